"""A router follows its file of keys, and writes its log."""

import asyncio
import json
import logging
import sys

import pytest

from tests.cluster.rig import until
from warmfleet.cluster import environment
from warmfleet.cluster.logs import JsonLines, TextLines
from warmfleet.cluster.settings import parse_settings


@pytest.fixture(params=["setting", "variable"])
async def followed(request, tmp_path, monkeypatch):
    path = tmp_path / "keys"
    path.write_text("old tenant=a\n")
    monkeypatch.setattr(environment, "KEYS_EVERY_S", 0.005)
    if request.param == "variable":
        monkeypatch.setenv("WARMFLEET_API_KEYS_FILE", str(path))
    settings = parse_settings({"api_key_file": path} if request.param == "setting" else {})
    keyring = environment.load_keyring(settings)
    task = asyncio.create_task(environment.follow_keys(settings, keyring))
    yield path, keyring
    assert not task.done()
    task.cancel()


async def test_a_changed_file_adds_revokes_and_limits_keys(followed):
    path, keyring = followed
    path.with_name("fresh").write_text("new tenant=a max_running=2\n")
    path.with_name("fresh").replace(path)
    await until(lambda: keyring.identify(b"new"))
    assert keyring.identify(b"old") is None
    path.write_text("new tenant=a max_running=3\n")
    await until(lambda: keyring.identify(b"new").max_running == 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"secret weight=x", "line 1: weight= takes"),
        (b"", "is empty"),
        (b"# secret", "only comments"),
        ("secret".encode("utf-16"), "not UTF-8"),
        (None, "Cannot read"),
    ],
)
async def test_a_bad_edit_keeps_the_old_keys_and_is_logged_once(followed, caplog, content, cause):
    path, keyring = followed
    path.unlink() if content is None else path.write_bytes(content)
    await until(lambda: cause in caplog.text)
    await asyncio.sleep(0.03)
    assert caplog.text.count(cause) == 1 and "secret" not in caplog.text
    assert keyring.identify(b"old") and not keyring.identify(b"")
    path.write_text("mended")
    await until(lambda: keyring.identify(b"mended"))


def test_every_event_is_one_line_of_json():
    try:
        raise ValueError("why")
    except ValueError:
        arguments = "warmfleet.x", logging.ERROR, "", 0, "a\n%s", ("\udc80",), sys.exc_info()
    record = logging.LogRecord(*arguments)
    record.created = 86400.5
    line = JsonLines().format(record)
    assert "\n" not in line and "ValueError: why" in json.loads(line)["traceback"]
    assert json.loads(line)["message"] == "a\n\\udc80"
    assert TextLines().format(record).startswith("1970-01-02T00:00:00.500Z a")
    record.fields, record.exc_info = {"status": 200}, None
    assert json.loads(JsonLines().format(record)) == {
        "time": "1970-01-02T00:00:00.500Z",
        "level": "error",
        "logger": "warmfleet.x",
        "status": 200,
    }


def test_a_log_level_may_be_in_capitals():
    assert parse_settings({"log-level": "DEBUG"}).log_level == "debug"
