"""What `warmfleet serve` does around Ray: the ledger's folder, the key file and the log."""

import json
import logging
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis

from warmfleet.cluster import environment, logs
from warmfleet.cluster.local import launch, private_redis, replica_logs
from warmfleet.cluster.settings import Settings, SetupError


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run")  # Short enough for a socket


@contextmanager
def running(folder, data):
    process, url = private_redis.start(private_redis.find_server(), folder, data)
    try:
        with redis.Redis.from_url(url) as client:
            yield client
    finally:
        process.kill()
        process.wait()


def test_the_data_outlives_a_kill_and_a_torn_write_but_damage_is_named(folder, tmp_path):
    data = private_redis.claim(tmp_path / "my ledger é", print)
    assert data.path.stat().st_mode & 0o777 == 0o700
    with running(folder, data) as client:
        client.set("kept", 1)
        private_redis.close_file(folder)
    [file] = data.path.rglob("*.incr.aof")
    file.write_bytes(file.read_bytes() + b"*3\r\n$3\r\nSET\r\n$4\r\nto")
    with running(folder, data) as client:
        assert client.keys() == [b"kept"]
    file.write_bytes(b"?" + file.read_bytes())
    with pytest.raises(SetupError, match=r"check-aof --fix"), running(folder, data):
        pass


def test_a_folder_is_taken_for_as_long_as_its_redis_lives(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(private_redis, "GRACE_S", -1.9)
    data, told = private_redis.claim(tmp_path, print), []
    with running(folder, data):
        os.close(data.lock)  # As when the command and its keeper are both killed
        with pytest.raises(SetupError, match="Another `warmfleet serve`, or its Redis"):
            private_redis.claim(tmp_path, told.append)
    os.close(private_redis.claim(tmp_path, told.append).lock)
    assert len(told) == 1 and "Waiting" in told[0]


def test_a_ledger_that_cannot_be_kept_stops_the_start(tmp_path, monkeypatch):
    with pytest.raises(SetupError, match=r"Cannot keep the ledger in /dev/null: Not a directory"):
        launch._claim_ledger_dir(Settings(ledger_dir="/dev/null"))
    with pytest.raises(SetupError, match="With --redis"):
        launch._claim_ledger_dir(Settings(ledger_dir=tmp_path, redis="redis://127.0.0.1"))
    monkeypatch.setattr(private_redis, "find_server", lambda: None)
    with pytest.raises(SetupError, match="needs redis-server"):
        launch._claim_ledger_dir(Settings(ledger_dir=tmp_path))


@pytest.mark.parametrize("is_flag", [True, False])
def test_routers_get_the_key_files_path_and_no_copy(is_flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {} if is_flag else {"WARMFLEET_API_KEYS_FILE": "keys"})
    for name in "old", "new":
        Path(name).write_text(f"{name}-key tenant={name}")
    Path("keys").symlink_to("old")
    given = Settings(api_key=["key tenant=flag"], api_key_file="keys" if is_flag else None)
    settings = launch._move_secrets_to_environment(given)
    Path("keys").unlink()
    Path("keys").symlink_to("new")
    monkeypatch.chdir("/")
    assert {it.tenant for it in environment.load_keyring(settings).callers} == {"flag", "new"}


def test_each_line_of_a_replica_is_shown_once_and_whole(tmp_path, capsys):
    def write(text):
        with path.open("a") as file:
            file.write(text)

    path, follower = tmp_path / "worker-a-1.err", replica_logs.ReplicaLogs(tmp_path, as_json=False)
    write(":actor_name:Router\nid=:info_message:\nid=__ray_tqdm_magic_token__\nha")
    follower.forward()
    write("lf\nlast\n")
    os.utime(path.rename(f"{path}.1"), (0, 0))
    write("first\n")
    follower.forward()
    follower.forward()
    shown = "id=:info_message:\nid=__ray_tqdm_magic_token__\nhalf\nlast\nfirst\n"
    assert capsys.readouterr().err == shown


def test_in_a_json_log_what_a_library_prints_is_json_too(tmp_path, capsys, caplog):
    ours = logs.JsonLines().format(logging.makeLogRecord({"msg": "ours", "levelname": "INFO"}))
    (tmp_path / "worker-a-1.err").write_bytes(f"{ours}\n".encode() + b"{100%s \xff\n")
    replica_logs.ReplicaLogs(tmp_path, as_json=True).forward()
    assert json.loads(capsys.readouterr().err)["message"] == "ours"
    assert caplog.messages == ["{100%s \ufffd"]
