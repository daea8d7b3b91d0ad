"""Finds a model's files, on the hub or in a folder, and names exactly which model they are."""

import json
from hashlib import sha256
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.worker.config import Dtype
from warmfleet.worker.model.config import ModelConfig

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


def load_config(folder: Path) -> ModelConfig:
    try:
        return ModelConfig.load(folder)
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot serve {folder}: {error}") from None


def choose_dtype(folder: Path, device: str) -> Dtype:
    config = json.loads((folder / "config.json").read_bytes())
    saved = config.get("dtype") or config.get("torch_dtype")
    if device == "cuda":
        return "float16" if saved == "float16" else "bfloat16"
    return "bfloat16" if saved == "bfloat16" else "float32"


def identify(settings: Settings, folder: Path) -> str:
    """Hash all that KV and block hashes depend on. The model's name is no part of it."""
    digest = sha256(f"{settings.dtype} {settings.block_size} ".encode())
    digest.update(sha256((folder / "config.json").read_bytes()).digest())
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
