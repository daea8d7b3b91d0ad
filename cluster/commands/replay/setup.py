"""The fleet that a replay imagines, and what its work costs."""

from dataclasses import dataclass, field

from warmfleet.worker.config import SchedulerConfig


@dataclass(frozen=True)
class CostModel:
    """The defaults are assumptions for a large model on a data-centre GPU, not measurements."""

    prefill_tokens_per_s: float = 6000.0
    step_s: float = 0.020  # Reading the weights, which a long enough prefill hides.
    sequence_s: float = 100e-6  # For each sequence that decodes,
    context_token_s: float = 40e-9  # and for each token of its context.
    pull_tokens_per_s: float = 60_000.0
    pull_latency_s: float = 0.005
    host_tokens_per_s: float = 300_000.0  # Restoring from host memory.
    index_delay_s: float = 0.1  # From a cache event to every router's mirror.
    disk_read_gb_per_s: float = 3.0  # Each worker's
    disk_write_gb_per_s: float = 1.5

    def seconds(self, prefill_tokens: int, num_decoding: int, context_tokens: float) -> float:
        """The length of one engine step."""
        return (
            max(self.step_s, prefill_tokens / self.prefill_tokens_per_s)
            + self.sequence_s * num_decoding
            + self.context_token_s * context_tokens
        )


@dataclass(frozen=True)
class Setup:
    workers: int = 1
    routers: int = 1
    cache_tokens: int = 512_000
    host_cache_tokens: int = 0
    routing: str = "affinity"
    kv_pull: bool = True
    serial: bool = False  # A request has no output, and waits for the one before it to end.
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    cost: CostModel = CostModel()
    state_tokens: int = 0  # A state's size, as so many tokens of KV. 0 is a model without states.
    tenants: int = 1  # Of equal weight. They are dealt the conversations in turn.
    disk_cache_gib: float = 0.0  # Each worker's
    token_bytes: int = 128 << 10  # A token's KV. This is Llama 3.1 8B's, in 16 bits.

    @property
    def disk_cache_tokens(self) -> int:
        return int(self.disk_cache_gib * 2**30) // self.token_bytes
