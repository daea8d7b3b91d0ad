"""The disk tier on real files, through real routers, workers and links."""

import asyncio
import errno
import os
import shutil
import stat
import threading

import pytest
from msgspec.structs import replace

from tests.cluster.rig import Reading, job, prompt, until
from warmfleet.cluster.link.connection import Link
from warmfleet.cluster.link.messages import Blocks
from warmfleet.cluster.worker_side.disk import folder, run_file, tier
from warmfleet.cluster.worker_side.disk.run_file import RunFormat
from warmfleet.cluster.worker_side.disk.tier import DiskConfig
from warmfleet.cluster.worker_side.rates import Rate
from warmfleet.router.backend import Sources
from warmfleet.worker.scheduling import disk_planner
from warmfleet.worker.step import STATELESS, StateShape

TEXT = prompt(0, 641)
SHAPES = [STATELESS, StateShape(recurrent_blocks=9), StateShape(window=40, row_blocks=1)]


@pytest.fixture
def rig(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "LOOK_EVERY_S", 0.05)
    monkeypatch.setattr(disk_planner, "MIN_PATIENCE_S", 20)
    # The toy model computes faster than any disk reads. tests/live has the measured rates.
    monkeypatch.setattr(Rate, "per_s", 1000.0)
    rig.disk = DiskConfig(tmp_path / "cache" / "warmfleet-test", 1 << 20, "toy")
    return rig


def files(rig):
    return sorted(rig.disk.base.glob("*/*.kv"))


async def write(rig, tokens=TEXT, **fields):
    stream = await rig.ask(tokens, **fields)
    for worker in rig.workers.values():
        await worker._disk.flush()
    return stream


async def restart(rig, workers=1, **options):
    for name, worker in list(rig.workers.items()):
        rig.kill_worker(name)
        await until(lambda worker=worker: worker._disk.folder.path is None)
    await until(lambda: not rig.routers[0].num_workers)
    for _ in range(workers):
        await rig.add_worker(**options)
    await until(rig.index_agrees)


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_new_worker_announces_the_files_and_hits_them(rig, shape):
    rig.state_shape = shape
    await rig.start()
    await write(rig)
    await restart(rig)
    assert (await rig.ask(TEXT)).sources == Sources(disk=640, required=1)
    totals = await rig.totals()
    assert totals["cached_tokens"] == totals["expected_tokens"] == totals["sources"]["disk"] == 640
    assert (await rig.ask(TEXT)).sources.device == 640


async def test_what_memory_has_evicted_is_read_once_for_all_who_ask(rig):
    await rig.start(cache_tokens=1024)
    for seed in range(4):
        await write(rig, prompt(seed, 641))
    streams = await asyncio.gather(*(rig.ask([*TEXT, number]) for number in range(5)))
    assert min(stream.sources.cached for stream in streams) >= 640
    assert sum(stream.sources.disk for stream in streams) == 640


async def test_a_prompt_that_leaves_a_run_midway_reads_its_start(rig):
    await rig.start()
    await write(rig)
    branch = TEXT[:200] + prompt(1, 300)
    await write(rig, branch)
    await restart(rig)
    assert (await rig.ask(branch)).sources.disk == 496
    assert (await rig.ask(TEXT)).sources.cached == 640


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_peer_pulls_from_the_holders_disk(rig, shape):
    rig.state_shape = shape
    await rig.start(routing="round-robin")
    await write(rig)
    await restart(rig, workers=2)
    assert (await rig.ask(TEXT)).sources.peer == 640


async def test_namespaces_and_salts_stay_apart_and_an_opt_out_leaves_nothing(rig):
    await rig.start()
    await write(rig, cache_prompt=False)
    await write(rig, prompt(1, 200))
    assert not files(rig)
    await write(rig, namespace="a", cache_salt="s")
    await restart(rig)
    for fields in ({}, {"namespace": "a"}, {"cache_salt": "s"}):
        assert not (await rig.ask(TEXT, **fields)).sources.cached
    same = {"namespace": "a", "cache_salt": "s"}
    assert not (await rig.ask(TEXT, cache_prompt=False, **same)).sources.cached
    assert (await rig.ask(TEXT, **same)).sources.disk == 640


async def test_a_prompt_with_the_same_hashes_and_other_tokens_misses(rig):
    fleet = await rig.start()
    await write(rig)
    await restart(rig)
    hashes = fleet.prepare(job(TEXT)).block_hashes
    for forged in (
        job([1, *TEXT[1:]], block_hashes=hashes),
        job(TEXT, namespace="b", block_hashes=hashes),
    ):
        assert not (await Reading(fleet, forged).finish()).sources.cached


async def test_files_are_private_and_hold_no_tokens(rig):
    rig.disk.base.mkdir(parents=True, mode=0o777)
    await rig.start()
    await write(rig)
    paths = [rig.disk.base, *rig.disk.base.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    spelled = b"".join(token.to_bytes(4, "little") for token in TEXT[:4])
    assert not any(spelled in path.read_bytes() for path in files(rig))


@pytest.mark.parametrize("change", ["model", "layout", "format"])
async def test_files_of_another_kind_are_ignored_and_kept(rig, monkeypatch, change):
    await rig.start()
    await write(rig)
    with monkeypatch.context() as patch:
        patch.setattr(rig, "disk", rig.disk._replace(model="other" if change == "model" else "toy"))
        patch.setattr(run_file, "FORMAT_VERSION", 2 if change == "format" else 1)
        await restart(rig, layout="other" if change == "layout" else "toy")
        assert not (await write(rig)).sources.cached
    await restart(rig)
    assert (await rig.ask(TEXT)).sources.disk == 640


async def test_the_size_bounds_all_models_files_and_the_oldest_go(rig):
    rig.disk = rig.disk._replace(max_bytes=200_000)
    await rig.start()
    for model in ("old", "new"):
        rig.disk = rig.disk._replace(model=model)
        await restart(rig)
        for seed in range(30):
            await write(rig, prompt(seed, 641))
            assert sum(path.stat().st_size for path in files(rig)) <= 200_000
    assert len({path.parent for path in files(rig)}) == 1
    await restart(rig)
    assert (await rig.ask(prompt(29, 641))).sources.disk == 640
    assert not (await rig.ask(prompt(0, 641))).sources.cached


async def test_workers_keep_to_their_own_folders_and_one_takes_over_what_is_left(rig):
    rig.disk = rig.disk._replace(workers_on_host=2)
    await rig.start(workers=2, routing="round-robin", kv_pull=False)
    texts = [TEXT[:100] + prompt(seed, 541) for seed in range(1, 5)]
    for text in texts:
        await write(rig, text)
    assert len({path.parent for path in files(rig)}) == 2
    await restart(rig)
    await asyncio.sleep(0.2)
    assert len({path.parent for path in files(rig)}) == 2, "the second worker may yet come"
    rig.disk = rig.disk._replace(workers_on_host=1)
    await restart(rig)
    await until(lambda: len(list(rig.disk.base.iterdir())) == 1)
    await restart(rig)
    assert [(await rig.ask(text)).sources.cached for text in texts] == [640] * 4


async def test_a_folder_that_nobody_comes_for_is_taken_over(rig, monkeypatch):
    monkeypatch.setattr(folder, "ABANDONED_S", 0.1)
    rig.disk = rig.disk._replace(workers_on_host=2)
    await rig.start()
    await write(rig)
    heir = await rig.add_worker()
    rig.kill_worker("w0")
    await until(lambda: heir._disk.planner.use.used_bytes)
    assert (await rig.ask(TEXT)).sources.disk == 640


async def test_a_reset_removes_every_models_files_before_it_answers(rig):
    fleet = await rig.start()
    await write(rig)
    rig.disk = rig.disk._replace(model="other")
    await restart(rig)
    await rig.ask(TEXT)
    running = Reading(fleet, job(prompt(1, 641), max_tokens=100))
    rig.step_s = 0.002
    await running.read()
    await fleet.reset_cache()
    assert not files(rig)
    await running.finish()
    await write(rig, [1])
    assert not files(rig)
    assert not (await rig.ask(TEXT)).sources.cached


@pytest.mark.parametrize("shape", SHAPES[:2])
async def test_damage_anywhere_in_a_file_costs_only_the_hit(rig, shape):
    rig.state_shape = shape
    await rig.start()
    await write(rig)
    for share in (0, 0.003, 0.01, 0.03, 0.1, 0.5, 0.999, None):
        data = bytearray((path := files(rig)[0]).read_bytes())
        if share is None:
            del data[-1]
        else:
            data[int(share * len(data))] ^= 4
        path.write_bytes(data)
        await restart(rig)
        assert (await write(rig)).sources.cached < 640
    await restart(rig)
    assert (await rig.ask(TEXT)).sources.disk == 640, "it is written again"


async def test_a_vanished_disk_starts_again(rig, caplog):
    await rig.start(cache_tokens=1024)
    for seed in range(3):
        await write(rig, prompt(seed, 641))
    shutil.rmtree(rig.disk.base.parent)
    rig.disk.base.parent.write_text("It cannot be made again yet.")
    assert not (await rig.ask(TEXT)).sources.disk
    await until(lambda: "cannot be used" in caplog.text)
    rig.disk.base.parent.unlink()
    await until(rig.workers["w0"]._disk.folder.is_in_place)
    await write(rig)
    await restart(rig)
    assert (await rig.ask(TEXT)).sources.disk == 640


async def test_on_a_full_disk_old_runs_make_way_for_new_ones(rig, monkeypatch, caplog):
    def append(*arguments, real=RunFormat.append):
        real(*arguments)
        if len(files(rig)) >= 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(RunFormat, "append", append)
    await rig.start()
    for seed in range(9):
        await write(rig, prompt(seed, 641))
    assert caplog.text.count("is full") == 1
    await restart(rig)
    assert (await rig.ask(prompt(8, 641))).sources.disk == 640


async def test_a_disk_that_hangs_delays_one_prompt_and_no_stream(rig, monkeypatch):
    await rig.start()
    for seed in range(2):
        await write(rig, prompt(seed, 641))
    await restart(rig)
    monkeypatch.setattr(disk_planner, "MIN_PATIENCE_S", 1)
    calls, thaw = [], threading.Event()
    for method in ("read", "append"):
        monkeypatch.setattr(RunFormat, method, lambda *_, m=method: calls.append(m) or thaw.wait())
    try:
        waiting = asyncio.create_task(rig.ask(TEXT))
        await until(lambda: calls)
        await rig.ask(prompt(7, 300))
        assert not waiting.done()
        assert not (await waiting).sources.cached
        assert not (await rig.ask(prompt(1, 641))).sources.cached
        assert calls.count("read") == 1
    finally:
        thaw.set()


async def test_a_pull_that_is_damaged_on_its_way_costs_only_the_hit(rig, monkeypatch, caplog):
    def send(link, message, real=Link.send):
        if isinstance(message, Blocks) and message.count:
            message = replace(message, data=bytes([message.data[0] ^ 1]) + message.data[1:])
        real(link, message)

    rig.disk = None
    await rig.start(workers=2, routing="round-robin")
    await rig.ask(TEXT)
    await until(rig.index_agrees)
    monkeypatch.setattr(Link, "send", send)
    assert not (await rig.ask(TEXT)).sources.cached
    assert "fail their checksum" in caplog.text


async def test_the_holder_evicts_first_what_a_peer_has_pulled(rig):
    rig.disk = None
    await rig.start(cache_tokens=2048, eviction="lru", routing="round-robin")
    older = prompt(1, 641)
    for tokens in (older, TEXT):
        await rig.ask(tokens)
    await rig.add_worker()
    await until(rig.index_agrees)
    await rig.ask([1])
    assert (await rig.ask(TEXT)).sources.peer == 640
    await rig.ask(prompt(2, 1100))
    await rig.ask([2])
    assert (await rig.ask(older)).sources.device == 640
