"""Every setting, once: each is a flag, a key of the config file and a key of Serve's `args`."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from warmfleet.cluster import vllm_settings
from warmfleet.router.text.formats import FORMAT_NAMES
from warmfleet.worker.config import Admission, EngineConfig, Eviction, SchedulerConfig
from warmfleet.worker.model.config import KvCacheDtype, ModelConfig, Quantization
from warmfleet.worker.protocol import MAX_DRAFT_TOKENS

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
MAX_DISK_GIB = 1 << 16
_MAX_FILE_BYTES = 1 << 20
_SCHEDULER = SchedulerConfig()


class SetupError(Exception):
    """The operator can fix this, and the message says how."""


def _count(default: int | None, help_text: str, least: int = 1, most: int = 1 << 40) -> Any:
    return Field(default, description=help_text, ge=least, le=most)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        protected_namespaces=(),
        str_strip_whitespace=True,
        str_min_length=1,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    model: str | None = Field(None, description="A model on the Hugging Face hub, or a folder.")
    revision: str | None = Field(None, description="The hub branch, tag or commit.")
    served_model_name: str | None = Field(None, description="The name that clients use.")
    model_aliases: list[str] = Field([], description="Another name for it. May be repeated.")
    chat_template: str | None = Field(None, description="A Jinja file to use as the chat template.")
    default_chat_template_kwargs: dict[str, Any] = Field(
        {}, description="The chat template's variables, as JSON. A request's own go first."
    )
    tool_format: str | None = Field(None, description=f"{', '.join(FORMAT_NAMES)}; else inferred.")
    allow_special_tokens: bool = Field(
        False, description="Let a message's text spell special tokens, and so forge turns."
    )
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = _count(8000, "The port to listen on.", most=65535)
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto prefers GPUs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Of the weights and the cache; auto follows the model."
    )
    quantization: str | None = Field(
        None, description="fp8, int8 or int4: quantise a 16-bit checkpoint as it loads."
    )
    kv_cache_dtype: KvCacheDtype = Field("auto", description="fp8 doubles a 16-bit cache.")
    tensor_parallel_size: int = _count(1, "GPUs over which each worker splits the model.", most=64)
    enforce_eager: bool = Field(False, description="On a GPU, use no CUDA graphs.")
    draft_tokens: int = _count(
        _SCHEDULER.draft_tokens, "Guessed tokens to check in a step; 0 is off.", 0, MAX_DRAFT_TOKENS
    )
    deterministic: bool = Field(
        False, description="Require the same bits in any batch, or refuse to start."
    )
    workers: int | None = _count(None, "By default all that the GPUs hold; 1 on a CPU.", most=1024)
    max_workers: int | None = _count(None, "Scale from `workers` up to this many.", most=1024)
    scale_down_delay_s: float = Field(300, description="How long spare workers stay.", ge=0)
    routers: int = _count(1, "How many routers take requests.", most=256)
    threads: int | None = _count(None, "A CPU worker's cores; by default its share.", most=1024)
    cache_tokens: int | None = _count(None, "Each worker's cache; by default its share of memory.")
    host_cache_tokens: int | None = _count(None, "Each worker's host tier; off on a CPU.", least=0)
    disk_cache: Path | None = Field(
        None, description="A folder on each machine, for a cache tier that outlives the workers."
    )
    disk_cache_gib: float | None = Field(
        None, description="The most that each worker keeps there.", gt=0, le=MAX_DISK_GIB
    )
    gpu_memory_utilization: float = Field(
        EngineConfig.gpu_memory_utilization, description="The share of a GPU to fill.", gt=0, le=1
    )
    block_size: Annotated[Literal[16, 32, 64], Field(description="Tokens in a block.")] = 16
    max_model_len: int | None = _count(None, "The most tokens in a prompt and its output.", least=2)
    max_batch_tokens: int | None = _count(None, "Tokens in a step: by the GPU, or 512 on a CPU.")
    max_running: int = _count(_SCHEDULER.max_running, "Requests that a worker runs at once.")
    max_waiting: int = _count(_SCHEDULER.max_waiting, "Requests that may wait for each worker.")
    admission: Admission = Field(_SCHEDULER.admission, description="reserve never preempts.")
    fairness: bool = Field(True, description="Share workers and routers among tenants by weight.")
    eviction: Eviction = Field(_SCHEDULER.eviction, description="Which blocks leave a full cache.")
    routing: Literal["affinity", "round-robin", "least-loaded"] = Field(
        "affinity", description="How a router picks a worker."
    )
    kv_pull: bool = Field(True, description="Fetch a prefix from a peer when that is faster.")
    request_timeout_s: float = Field(3600, description="A request's longest life.", gt=0, le=1e6)
    drain_timeout_s: float = Field(
        30, description="How long a leaving worker keeps its requests.", ge=0, le=3600
    )
    redis: str | None = Field(None, description="A Redis URL; {head} is Ray's head node.")
    cluster_name: str = Field(
        "default", description="Keeps clusters apart in one Redis.", pattern=r"^[\w.-]{1,64}$"
    )
    ledger_dir: Path | None = Field(
        None, description="A folder in which `warmfleet serve` keeps its ledger across restarts."
    )
    store_responses: bool = Field(True, description="Keep /v1/responses in Redis, encrypted.")
    response_ttl_s: float = Field(3600, description="How long a response is kept.", gt=0, le=3e6)
    response_store_mib: int = _count(256, "The most that stored responses take in Redis.")
    api_key: list[str] = Field([], description="A key that clients must send. May be repeated.")
    api_key_file: Path | None = Field(None, description="A file of keys, one a line.")
    record_trace: Path | None = Field(None, description="Append each request's hashes to a file.")
    log_format: Literal["text", "json"] = Field("text", description="Of every line of the log.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="info has a line for each request."
    )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model or CPU_MODEL

    @property
    def scheduler(self) -> SchedulerConfig:
        shared = type(self).model_fields.keys() & SchedulerConfig.__dataclass_fields__.keys()
        values = self.model_dump(include=shared, exclude_none=True)
        if self.device == "cpu":  # Running streams wait for a whole step, and a CPU's are slow.
            values.setdefault("max_batch_tokens", 512)
        return SchedulerConfig(**values)

    @property
    def gpus_per_worker(self) -> int:
        return self.tensor_parallel_size if self.device == "cuda" else 0

    def engine_config(self, folder: Path, model: ModelConfig, workers_on_host: int) -> EngineConfig:
        """One worker's, once `application.resolve` has filled in these settings."""
        assert self.device != "auto" and self.dtype != "auto"
        return EngineConfig(
            folder=folder,
            device=self.device,
            dtype=self.dtype,
            num_threads=self.threads,
            cache_tokens=self.cache_tokens,
            host_cache_tokens=self.host_cache_tokens,
            gpu_memory_utilization=self.gpu_memory_utilization,
            workers_on_host=workers_on_host,
            scheduler=self.scheduler,
            model=model,
            quantization=cast(Quantization | None, self.quantization),
            kv_cache_dtype=self.kv_cache_dtype,
            tensor_parallel_size=self.tensor_parallel_size,
            enforce_eager=self.enforce_eager,
            deterministic=self.deterministic,
        )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: Any) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("it is not a yes or no setting")
        if info.field_name in ("api_key", "model_aliases") and not isinstance(value, list | tuple):
            return [value]
        if info.field_name == "default_chat_template_kwargs" and isinstance(value, str):
            try:
                return json.loads(value)
            except (ValueError, RecursionError):
                raise ValueError('it should be JSON, like {"enable_thinking": false}') from None
        if info.field_name in ("log_format", "log_level") and isinstance(value, str):
            return value.lower()
        return int(value) if info.field_name == "block_size" and isinstance(value, str) else value

    @field_validator("tool_format")
    @classmethod
    def _check_tool_format(cls, name: str | None) -> str | None:
        if name and name not in FORMAT_NAMES:
            known = ", ".join(FORMAT_NAMES)
            raise ValueError(f"it is one of {known}. Leave it out to go by the chat template")
        return name

    @field_validator("quantization")
    @classmethod
    def _check_quantization(cls, name: str | None) -> str | None:
        if name and name not in (*get_args(Quantization), *vllm_settings.SAVED_FORMATS):
            raise ValueError("it is fp8, int8 or int4. Leave it out for a quantised checkpoint")
        return name

    @field_validator("redis")
    @classmethod
    def _check_redis(cls, url: str | None) -> str | None:
        if url and not url.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("it should look like redis://HOST:PORT")
        return url

    @model_validator(mode="after")
    def _check_together(self) -> "Settings":
        if self.max_workers and self.max_workers < (self.workers or 1):
            raise ValueError(f"max_workers ({self.max_workers}) is below workers ({self.workers})")
        if self.cache_tokens and self.cache_tokens < 2 * self.block_size:
            raise ValueError(f"cache_tokens must be at least two blocks ({2 * self.block_size})")
        if self.disk_cache and not self.disk_cache_gib:
            raise ValueError("disk_cache needs disk_cache_gib, the size of each worker's part")
        if self.disk_cache_gib and not self.disk_cache:
            raise ValueError("disk_cache_gib needs disk_cache, the folder to keep it in")
        return self


def parse_settings(*layers: Mapping[Any, Any]) -> Settings:
    """Read layers of values, of which later ones win. A null leaves a setting as it was."""
    values: dict[str, Any] = {}
    for layer in layers:
        names = [canonical(str(key), value) for key, value in layer.items()]
        for name, value in zip(names, layer.values(), strict=True):
            if name and names.count(name) > 1:
                raise SetupError(f"The setting {name} is given twice.")
            ours = vllm_settings.our_values(name, value) if name else {}
            values |= {key: it for key, it in ours.items() if it is not None}
    try:
        return Settings(**values)
    except ValidationError as error:
        # Values stay out of the message: one of them may be a secret.
        problems = [
            ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
            for problem in error.errors()
        ]
        raise SetupError(f"Bad setting: {'; '.join(problems)}.") from None


def canonical(key: str, value: Any) -> str | None:
    """Our name for a setting, or None for one of vLLM's that can be dropped."""
    name = key.strip().lstrip("-").replace("-", "_").lower()
    name = vllm_settings.RENAMED.get(name, name)
    if name in Settings.model_fields:
        return name
    try:
        if vllm_settings.is_ignored(name, value):
            return None
    except ValueError as error:
        raise SetupError(str(error)) from None
    close = difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0.75)
    hint = f"Did you mean {close[0]}?" if close else "Leave it out: `serve --help` lists them all."
    raise SetupError(f"There is no setting {key[:80]!r}. {hint}")


def read_config_file(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise SetupError(f"{path} is over the limit of 1 MiB for a config file.")
        values, node = yaml.safe_load(data), yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = " The file has a no-break space." if "\xa0".encode() in data else ""
        raise SetupError(f"{path}, line {line}: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not UTF-8 or UTF-16 text.") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply: settings are flat.") from None
    if node is None or values is None:
        return {}
    if not isinstance(values, dict):
        raise SetupError(f"{path} should hold one `setting: value` a line.")
    if "applications" in values:
        raise SetupError(f"{path} is a Serve config: give it to `serve deploy`.")
    keys = [key.value for key, _ in node.value]
    if repeated := next((key for key in values if keys.count(key) > 1), None):
        raise SetupError(f"{path} sets {repeated} twice.")
    return values
