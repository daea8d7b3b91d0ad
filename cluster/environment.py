"""Secrets. Each comes from a variable NAME, or from the file that NAME_FILE points to."""

import asyncio
import logging
import os
import re
from pathlib import Path

from warmfleet.cluster.settings import Settings, SetupError
from warmfleet.router.api.tenants import Keyring

log = logging.getLogger(__name__)

KEYS_EVERY_S = 0.5
API_KEYS = "WARMFLEET_API_KEYS"
CLUSTER_SECRET = "WARMFLEET_SECRET"
REDIS_PASSWORD = "WARMFLEET_REDIS_PASSWORD"


def read_secret(name: str) -> str | None:
    if value := os.environ.get(name, "").strip():
        return value
    path = os.environ.get(f"{name}_FILE")
    return _read(Path(path)).strip() if path else None


def load_keyring(settings: Settings) -> Keyring:
    return _parse_keys(_read_keys(settings))


async def follow_keys(settings: Settings, keyring: Keyring) -> None:
    """Give a keyring the keys of its files whenever they change. A bad edit changes nothing."""
    tried = last = None
    while not keyring.is_open:
        await asyncio.sleep(KEYS_EVERY_S)
        try:
            found: list[str] | str = await asyncio.to_thread(_read_keys, settings)
        except SetupError as error:
            found = str(error)
        # A file that is being written may end in half a key, so it must read the same twice.
        if found == last and found != tried:
            tried = found
            await _adopt(keyring, found)
        last = found


async def _adopt(keyring: Keyring, texts_or_error: list[str] | str) -> None:
    try:
        if isinstance(texts_or_error, str):
            raise SetupError(texts_or_error)
        fresh = await asyncio.to_thread(_parse_keys, texts_or_error)
    except SetupError as error:
        log.error("The API keys stay as they were. %s", error)
        return
    if [vars(it) for it in fresh.callers] != [vars(it) for it in keyring.callers]:
        keyring.adopt(fresh)
        log.info("The API keys have changed: there are %d.", len(fresh.callers))


def _read_keys(settings: Settings) -> list[str]:
    """The file's text comes first, so that an error's line number is the file's own."""
    in_file = _read(settings.api_key_file) if settings.api_key_file else ""
    return [text for text in (in_file, _unquote(read_secret(API_KEYS) or "")) if text]


def _parse_keys(texts: list[str]) -> Keyring:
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
        text = path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text.") from None
    if not text.strip():
        raise SetupError(f"{path} is empty.")
    return text
