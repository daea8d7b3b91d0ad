"""Secrets. Each comes from a variable NAME, or from the file that NAME_FILE points to."""

import os
import re
from pathlib import Path

from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.router.api.tenants import Keyring

API_KEYS = "WARMFLEET_API_KEYS"
CLUSTER_SECRET = "WARMFLEET_SECRET"
REDIS_PASSWORD = "WARMFLEET_REDIS_PASSWORD"


def read_secret(name: str) -> str | None:
    if value := os.environ.get(name, "").strip():
        return value
    path = os.environ.get(f"{name}_FILE")
    return _read(Path(path)) if path else None


def load_keyring(settings: Settings) -> Keyring:
    sources = [
        _unquote(read_secret(API_KEYS) or ""),
        settings.api_key_file and _read(settings.api_key_file),
    ]
    texts = [text for text in sources if text]
    try:
        keyring = Keyring.parse("\n".join(texts))
    except ValueError as error:
        raise SetupError(str(error)) from None
    if texts and keyring.is_open:
        raise SetupError("The API keys hold only comments, which would leave the server open.")
    return keyring


def _unquote(text: str) -> str:
    """kubectl keeps the quotes of an env file that was written for a shell."""
    match = re.fullmatch(r"([\"'])(.+)\1", text, re.DOTALL)
    return match[2] if match else text


def _read(path: Path) -> str:
    try:
        text = path.expanduser().read_text("utf-8-sig").strip()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text.") from None
    if not text:
        raise SetupError(f"{path} is empty.")
    return text
