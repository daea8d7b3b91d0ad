"""The body of /stats. The metrics, the advice, the dashboard and `warmfleet status` all read it."""

from collections.abc import AsyncIterator
from typing import Literal, NamedTuple, NotRequired, TypedDict

# "short" has fewer workers than were asked for, and "down" has none.
FleetState = Literal["starting", "serving", "short", "down"]


class Summary(TypedDict):
    """The totals of one tenant, or of all."""

    requests: int
    rejected: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    hit_rate: float
    sources: dict[str, int]  # Prompt tokens, by the fields of `Sources`.
    expected_tokens: int
    overestimated_tokens: int
    underestimated_tokens: int
    recomputed_tokens: int
    preemptions: int
    failovers: int
    draft_tokens: int  # Guessed tokens that the model checked,
    accepted_tokens: int  # and those of them that were right.
    endings: dict[str, int]  # Requests, by how they ended.
    refusals: dict[str, int]  # Responses with an error's status, by that status.


class KeyLimits(TypedDict):
    """One key's settings. None is no limit."""

    key: str  # An id that does not reveal it.
    role: str
    weight: float
    priority: int | None
    max_running: int | None
    requests_per_minute: int | None
    tokens_per_minute: int | None


class UsageRow(TypedDict):
    day: str | None  # In UTC, as YYYY-MM-DD. None is the time before the ledger kept days.
    model: str
    tenant: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class UsageReport(NamedTuple):
    days: AsyncIterator[list[UsageRow]]  # Rows by day, model and tenant, a day or less at a time.
    is_stale: bool  # Redis had no part in them.


class ProcessStats(TypedDict):
    id: str
    pid: int
    node: str


class WorkerStats(ProcessStats):
    device: str
    draining: bool
    # Its `Load`
    num_running: int
    num_waiting: int
    queued_tokens: int
    context_tokens: int
    held_blocks: int
    cached_blocks: int
    host_blocks: int
    total_preemptions: int
    prefill_tokens_per_s: float
    pull_tokens_per_s: float
    # Its `Capacity`
    block_size: int
    num_blocks: int
    num_host_blocks: int
    max_model_len: int
    max_running: int
    state_blocks: int  # Its largest saved state, or 0 if the model needs none
    kv_cache_usage: float
    # As the answering router sees it
    booked: int  # This router's open requests there.
    indexed_blocks: int
    index_agrees: bool
    # A back end may lack the rest.
    block_bytes: NotRequired[int]
    disk_bytes: NotRequired[int]
    max_disk_bytes: NotRequired[int]  # 0 with no disk tier
    disk_tokens_per_s: NotRequired[float]


class Viewer(TypedDict):
    """Whose key asked."""

    tenant: str
    role: str


class Stats(TypedDict):
    model: str
    block_size: int
    max_model_len: int
    ledger_stale: bool  # Redis does not work.
    ledger_partial: bool  # This router is cut off, so another may have shown higher totals.
    time_s: float
    totals: Summary
    tenants: dict[str, Summary]
    router: str  # The one that answered.
    routers: list[ProcessStats]
    workers: list[WorkerStats]
    advice: list[str]
    # A back end may lack the rest.
    state: NotRequired[FleetState]
    wanted_workers: NotRequired[int]
    trouble: NotRequired[str]  # Why there is no worker, when waiting alone may not bring one.
    keys: NotRequired[dict[str, list[KeyLimits]]]  # By tenant.
    viewer: NotRequired[Viewer]  # The HTTP layer adds it.
