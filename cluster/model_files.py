"""Finds a model's files, on the hub or in a folder, and names exactly which model they are."""

from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, get_args

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.cluster.vllm_settings import SAVED_FORMATS
from warmfleet.worker.config import Dtype
from warmfleet.worker.model.config import ModelConfig, Quantization, read_json
from warmfleet.worker.model.formats.declarations import MODELOPT_FILE

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]
_NUM_SAMPLES = 4096
_SAMPLE_BYTES = 256


def is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def fetch(settings: Settings, *, weights: bool) -> Path:
    """Return the model's folder. Routers need no weights."""
    model = settings.model
    assert model is not None
    if is_folder(model):
        return Path(model).expanduser().resolve()
    patterns = _TEXT_FILES + _WEIGHT_FILES if weights else _TEXT_FILES
    try:
        return Path(snapshot_download(model, revision=settings.revision, allow_patterns=patterns))
    except GatedRepoError:
        reason = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except RevisionNotFoundError:
        reason = f"has no revision {settings.revision!r}"
    except (RepositoryNotFoundError, HFValidationError):
        reason = "is neither a folder nor on the hub (a private model needs HF_TOKEN)"
    except OSError as error:
        reason = f"is not a folder, and the hub did not give it: {str(error).splitlines()[0]}"
    raise SetupError(f"The model {model!r} {reason}.")


class KnownConfig(NamedTuple):
    """A config as the driver read it, which spares every replica the import of transformers."""

    source: bytes  # The files that it was read from
    config: ModelConfig


def know_config(folder: Path) -> KnownConfig:
    try:
        source = _read_source(folder)
    except OSError:  # The reader names the cause.
        source = b""
    return _read_config(folder, source)


def load_config(folder: Path, known: KnownConfig | None = None) -> ModelConfig:
    """Read the folder's config, unless it is still the known one."""
    if known and known.source == _read_source(folder):
        return known.config
    return know_config(folder).config


def _config_files(folder: Path) -> list[Path]:
    return [folder / "config.json", *folder.glob(MODELOPT_FILE)]


def _read_source(folder: Path) -> bytes:
    return b"".join(path.read_bytes() for path in _config_files(folder))


@lru_cache(maxsize=1)
def _read_config(folder: Path, source: bytes) -> KnownConfig:
    try:
        return KnownConfig(source, ModelConfig.load(folder))
    except ValueError as error:
        raise SetupError(f"{str(error)[0].upper()}{str(error)[1:]}") from None


def choose_dtype(folder: Path, device: str, is_quantized: bool = False) -> Dtype:
    config = read_json(folder / "config.json")
    config = (config.get("text_config") or {}) | {k: v for k, v in config.items() if v}
    saved = config.get("dtype") or config.get("torch_dtype")
    if device == "cuda":
        return "float16" if saved == "float16" else "bfloat16"
    # A CPU multiplies quantised weights fastest in a 16-bit model.
    return "bfloat16" if saved == "bfloat16" or is_quantized else "float32"


def choose_quantization(saved: str | None, wanted: str | None) -> str | None:
    """What to do to the weights as they load: nothing, if `wanted` names the format they are in."""
    if wanted is None or saved in SAVED_FORMATS.get(wanted, ()):
        return None
    if saved:
        raise SetupError(f"The checkpoint is in {saved}, not {wanted}: leave out --quantization.")
    if wanted not in get_args(Quantization):
        raise SetupError(
            f"The checkpoint is not quantised, so it cannot be read as {wanted}. Serve one that "
            "is, or quantise this one as it loads, with --quantization fp8, int8 or int4."
        )
    return wanted


def identify(settings: Settings, folder: Path) -> str:
    """Hash all that KV and block hashes depend on. The model's name is no part of it."""
    digest = sha256(f"{settings.dtype} {settings.block_size} ".encode())
    # These count only when they are set, so that earlier versions agree on the plain model.
    form = {"quantization", "kv_cache_dtype", "tensor_parallel_size"}
    for name, value in sorted(settings.model_dump(include=form, exclude_defaults=True).items()):
        digest.update(f"{name}={value} ".encode())
    digest.update(sha256(_read_source(folder)).digest())
    if settings.model and not is_folder(settings.model):
        digest.update(folder.name.encode())  # The hub's commit, which covers the weights' hashes.
        return digest.hexdigest()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class ModelFolder:
    """A replica's model, as it was when the replica started."""

    def __init__(self, settings: Settings, *, weights: bool) -> None:
        self._settings, self.path = settings, fetch(settings, weights=weights)
        self._stamps = self._stamp()
        self.identity = self._latest = identify(settings, self.path)

    @property
    def lasting_identity(self) -> str:
        """For KV that outlives the fleet. `identity` only samples a folder's weights, so it could
        miss a small edit between two starts."""
        if not is_folder(self._settings.model or ""):
            return self.identity
        paths = sorted(self.path.glob("*.safetensors"))
        return f"{self.identity} {[path.stat().st_mtime_ns for path in paths]}"

    def has_changed(self) -> bool:
        """Whether a replica that started now would be another model. It may raise OSError."""
        if (stamps := self._stamp()) != self._stamps:
            self._latest, self._stamps = identify(self._settings, self.path), stamps
        return self._latest != self.identity

    def _stamp(self) -> list[tuple[str, int, int]]:
        paths = [*_config_files(self.path), *sorted(self.path.glob("*.safetensors"))]
        return [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
