"""Each of the simulated device's rules stops a small program, and lets its legal twin run."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.device.faults import HiddenWait, IllegalCapture, Race, WrongDevice
from tests.gpu.device.gpu import SimulatedGpu

both = pytest.mark.parametrize("is_legal", [False, True], ids=["wrong", "right"])


@pytest.fixture
def gpu():
    with SimulatedGpu() as simulated:
        yield simulated


def stopped(fault, is_legal=False, match=None):
    return nullcontext() if is_legal else pytest.raises(fault, match=match)


def numbers(count=8):
    return torch.arange(count, dtype=torch.float32, device="cuda")


def pinned(count=8):
    return torch.zeros(count, pin_memory=True)


def beside():
    """A context for work on a new stream, which starts after all that has been queued."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream, torch.cuda.stream(stream)


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = work()
    return graph, result


@triton.jit
def _add_at(values, places, amount):
    place = values + tl.load(places + tl.program_id(0))
    tl.store(place, tl.load(place) + amount)


def test_nothing_stays_patched():
    def patched():
        owners = (
            torch,
            torch.cuda,
            torch.Tensor,
            threading.Thread,
            type(_add_at),
            triton.JITFunction,
        )
        return [dict(vars(owner)) for owner in owners], torch._C._len_torch_function_stack()

    with SimulatedGpu():  # Whatever is imported lazily
        pass
    before = patched()
    with pytest.raises(HiddenWait), SimulatedGpu() as gpu, gpu.serving():
        numbers().tolist()
    assert patched() == before
    assert torch._C._len_torch_dispatch_stack() == 0


WAITS = {
    "item": lambda x: x[0].item(),
    "truth": lambda x: bool(x[1]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "where with one argument": lambda x: torch.where(x > 2),
    "repeats on the device": lambda x: x.repeat_interleave(x.long()),
    "reading by a mask": lambda x: x[x > 2],
    "writing by a mask": lambda x: x.index_put_((x > 6,), x[:1] + 1),
    "an index on the host": lambda x: x[torch.tensor([1, 2])],
    "a list as an index": lambda x: x[[1, 2]],
    "setting one element": lambda x: x.__setitem__(0, 1.0),
    "a tensor from a list": lambda x: torch.tensor([1, 2], device="cuda"),
    "a blocking upload": lambda x: x.copy_(pinned()),
    "a pageable upload": lambda x: torch.zeros(8).to("cuda", non_blocking=True),
    "a pageable download": lambda x: torch.zeros(8).copy_(x, non_blocking=True),
    "a pinned tensor with gaps": lambda x: x.copy_(pinned(16)[::2], non_blocking=True),
    "the device": lambda x: torch.cuda.synchronize(),
    "a stream": lambda x: torch.cuda.current_stream().synchronize(),
    "a compilation": lambda x: _add_at[(1,)](x, x.long(), 1.0),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_legal_only_before_serving(gpu, name, mode):
    with mode():
        x = numbers()
        with gpu.serving(), stopped(HiddenWait):
            WAITS[name](x)
        WAITS[name](x)


def test_a_step_through_pinned_memory_waits_only_for_its_event(gpu):
    with gpu.serving():
        x = torch.arange(4.0).pin_memory().to("cuda", non_blocking=True)
        x[2:] = 7.0
        result = torch.where(x > 0, x[x.long() % 4], -1.0).to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event()
        assert not gpu.event_waits
        done.synchronize()
        done.synchronize()
    assert result.tolist() == [-1, 1, 7, 7]
    assert [wait.partition(".")[0] for wait in gpu.event_waits] == ["test_device_rules"]


@both
def test_a_kernel_is_compiled_again_for_another_alignment(gpu, is_legal):
    x, places = numbers(), numbers(1).long()
    _add_at[(1,)](x, places, 1.0)
    with gpu.serving(), stopped(HiddenWait, is_legal):
        _add_at[(1,)](x[4 if is_legal else 1 :], places, 2.0)


@both
@pytest.mark.parametrize("uses", ["write read", "read write", "write write"])
def test_streams_must_wait_for_each_other(gpu, uses, is_legal):
    x = numbers()
    first, second = ({"read": x.sum, "write": x.zero_}[use] for use in uses.split())
    stream, aside = beside()
    with aside:
        first()
    if is_legal:
        torch.cuda.current_stream().wait_stream(stream)
    with stopped(Race, is_legal):
        second()


@both
def test_an_event_orders_only_the_work_before_it(gpu, is_legal):
    x, (stream, aside) = numbers(), beside()
    with aside:
        early = stream.record_event()
        x.add_(1)
        late = stream.record_event()
    torch.cuda.current_stream().wait_event(late if is_legal else early)
    with stopped(Race, is_legal):
        x.sum()


def test_order_passes_through_other_streams_and_through_the_host(gpu):
    x, (first, aside) = numbers(), beside()
    with aside:
        x.add_(1)
    second = torch.cuda.Stream()
    second.wait_stream(first)
    second.record_event().synchronize()
    assert x.sum().item() == 36


PARTS = {
    "rows": lambda x, at, index: x.view(2, 4)[at].add_(1),
    "columns": lambda x, at, index: x.view(4, 2)[:, at].add_(1),
    "index_fill_": lambda x, at, index: x.index_fill_(0, index, 1),
    "index_put_": lambda x, at, index: x.index_put_((index,), x[index] + 1),
    "kernel": lambda x, at, index: _add_at[(2,)](x, index, 1.0),
}


@both
@pytest.mark.parametrize("interprets", [False, True], ids=["lockstep", "interpreter"])
@pytest.mark.parametrize("name", PARTS)
def test_only_the_bytes_that_are_touched_can_race(name, interprets, is_legal):
    if interprets and not triton.knobs.runtime.interpret:
        pytest.skip("TRITON_INTERPRET is not set")
    with SimulatedGpu(interprets=interprets):
        x, indices = numbers(), torch.tensor([[0, 5], [2, 7]], device="cuda")
        with beside()[1]:
            PARTS[name](x, 0, indices[0])
        with stopped(Race, is_legal):
            PARTS[name](x, int(is_legal), indices[int(is_legal)])


@both
@pytest.mark.parametrize("read", [torch.Tensor.tolist, np.asarray, torch.sum])
def test_a_download_is_read_only_after_its_event(gpu, read, is_legal):
    result = numbers().to("cpu", non_blocking=True)
    if is_legal:
        torch.cuda.current_stream().record_event().synchronize()
    with stopped(Race, is_legal):
        read(result)


def test_an_older_numpy_view_shows_garbage_until_the_download_has_ended(gpu):
    view = (buffer := pinned()).numpy()
    buffer.copy_(numbers(), non_blocking=True)
    again = buffer.to("cuda", non_blocking=True)
    assert np.isnan(view).all()
    assert again.tolist() == view.tolist() == list(range(8))


@both
@pytest.mark.parametrize("through", [lambda it: it, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_the_host_must_not_overwrite_what_an_upload_still_reads(gpu, through, is_legal):
    buffer = pinned()
    view = through(buffer)
    buffer[:4].to("cuda", non_blocking=True)
    with stopped(Race, is_legal):
        view[4 if is_legal else 3] = 1
        torch.cuda.synchronize()


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait_stream"])
def test_memory_is_not_reused_while_another_stream_uses_it(gpu, remedy):
    x, (stream, aside) = numbers(), beside()
    with aside:
        x.add_(1)
    if remedy == "record_stream":
        x.record_stream(stream)
    del x
    if remedy == "wait_stream":
        torch.cuda.current_stream().wait_stream(stream)
    with stopped(Race, remedy, "freed"):
        numbers()


@both
def test_pinned_memory_is_held_back_for_a_copy_but_not_for_a_kernel(gpu, is_legal):
    x, places = numbers(), torch.tensor([3]).pin_memory()
    _add_at[(1,)](x, places.to("cuda", non_blocking=True) if is_legal else places, 1.0)
    del places
    with stopped(Race, is_legal, "freed"):
        pinned()


@both
def test_one_copy_stays_within_one_pinned_range(gpu, is_legal):
    host, runtime = torch.zeros(2, 1024), torch.cuda.cudart()
    for half in host:
        torch.cuda.check_error(runtime.cudaHostRegister(half.data_ptr(), half.nbytes, 0))
    start = 1024 if is_legal else 1020
    with gpu.serving(), stopped(Race, is_legal, "pinned by itself"):
        host.view(-1)[start : start + 8].copy_(numbers(), non_blocking=True)
    for half in host:
        torch.cuda.check_error(runtime.cudaHostUnregister(half.data_ptr()))


@both
def test_a_kernel_may_know_each_pinned_range_by_another_address(is_legal):
    with SimulatedGpu(remaps=True):
        host, runtime = torch.zeros(2, 1024), torch.cuda.cudart()
        for half in host:
            runtime.cudaHostRegister(half.data_ptr(), half.nbytes, 0)
        values, place = (host[1], 0) if is_legal else (host, 1024)
        with stopped(WrongDevice, is_legal, "outside"):
            _add_at[(1,)](values, torch.tensor([place], device="cuda"), 1.0)
        for half in host:
            runtime.cudaHostUnregister(half.data_ptr())
    assert host[1, 0] == is_legal


def test_host_memory_is_not_freed_while_it_is_pinned():
    with pytest.raises(Race, match="still pinned"), SimulatedGpu():
        host = torch.zeros(1024)
        torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
        del host


def test_a_failure_to_pin_is_raised_once_more_by_the_next_kernel():
    with SimulatedGpu(max_pinned_bytes=4096):
        host, runtime = torch.zeros(2, 1024), torch.cuda.cudart()
        first, second = (runtime.cudaHostRegister(it.data_ptr(), it.nbytes, 0) for it in host)
        torch.cuda.check_error(first)
        with pytest.raises(torch.cuda.CudaError, match="out of memory"):
            torch.cuda.check_error(second)
        with pytest.raises(RuntimeError, match="out of memory"):
            numbers()
        numbers()
        runtime.cudaHostUnregister(host.data_ptr())


def test_queries_are_late_by_the_seed_and_a_true_one_orders_the_host():
    def count_queries(seed):
        with SimulatedGpu(seed) as gpu:
            for _ in range(10):
                result = numbers().to("cpu", non_blocking=True)
                done = torch.cuda.current_stream().record_event()
                while not done.query():
                    with stopped(Race):
                        result.tolist()
                assert done.query() and result[7] == 7
            return gpu.counts["early queries"]

    assert 0 < count_queries(0) == count_queries(0) != count_queries(1)


MIXES = {
    "a sum": lambda x, other: x + other,
    "cat": lambda x, other: torch.cat([x, other]),
    "index_select": lambda x, other: x.index_select(0, other.long()),
    "an indexed tensor": lambda x, other: other[x.long()],
    "an output": lambda x, other: torch.add(x, 1, out=other),
    "a kernel": lambda x, other: _add_at[(1,)](other, x.long(), 1.0),
}


@both
@pytest.mark.parametrize("name", MIXES)
def test_operands_share_a_device(gpu, name, is_legal):
    with stopped(WrongDevice, is_legal):
        MIXES[name](numbers(), torch.zeros(8, device="cuda" if is_legal else "cpu"))


def test_a_kernel_may_use_pinned_memory_and_an_operator_a_scalar_on_the_host(gpu):
    buffer, x = pinned(), numbers(2) * torch.tensor(3.0)
    _add_at[(2,)](buffer, x.long(), 1.0)
    torch.cuda.synchronize()
    assert (x.device.type, buffer.is_cuda, buffer.is_pinned()) == ("cuda", False, True)
    assert buffer.tolist() == [1, 0, 0, 1, 0, 0, 0, 0]


@both
def test_a_kernel_stays_within_its_memory(gpu, is_legal):
    with stopped(WrongDevice, is_legal, "outside"):
        _add_at[(1,)](numbers(), torch.tensor([7 if is_legal else 8], device="cuda"), 1.0)


def on_another_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        x.add_(1)


NOT_CAPTURED = {
    "item": lambda x: x[0].item(),
    "a pageable upload": lambda x: x.copy_(torch.zeros(8), non_blocking=True),
    "staging": lambda x: x.copy_(torch.zeros(8).pin_memory(), non_blocking=True),
    "a compilation": lambda x: _add_at[(1,)](x, x.long(), 1.0),
    "another stream": on_another_stream,
    "an event": lambda x: torch.cuda.Event().synchronize(),
    "a query": lambda x: torch.cuda.Event().query(),
}


@pytest.mark.parametrize("name", NOT_CAPTURED)
def test_some_things_are_legal_only_outside_a_capture(gpu, name):
    x = numbers()
    with stopped(IllegalCapture):
        captured(lambda: NOT_CAPTURED[name](x))
    NOT_CAPTURED[name](x)


def test_a_replay_has_the_captured_addresses_grid_and_scalars(gpu):
    first, places = numbers(4), numbers(4).long()
    _add_at[(1,)](first, places, 0.0)
    state = {"x": first, "count": 2, "amount": 10.0}

    def work():
        _add_at[(state["count"],)](state["x"], places, state["amount"])
        return state["x"] * 2

    graph, doubled = captured(work)
    assert first.tolist() == [0, 1, 2, 3] and doubled.isnan().all()
    state.update(x=numbers(4) + 100, count=4, amount=0.0)
    places.copy_(places.flip(0))
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [0, 2, 44, 46]


@both
@pytest.mark.parametrize("by_kernel", [False, True])
def test_a_graph_does_not_keep_its_inputs_alive(gpu, by_kernel, is_legal):
    inputs, places = [numbers()], numbers(1).long()
    work = (lambda: _add_at[(1,)](inputs[0], places, 1.0)) if by_kernel else lambda: -inputs[0]
    work()
    graph, _ = captured(work)
    if not is_legal:
        inputs.clear()
    with stopped(IllegalCapture, is_legal, "freed"):
        graph.replay()


@pytest.mark.parametrize("shares", [False, True])
def test_graphs_that_share_a_pool_ruin_each_others_outputs(gpu, shares):
    x, pool = numbers(), torch.cuda.graph_pool_handle() if shares else None
    (earlier, one), (later, two) = (captured(lambda: (x + 1) * 2, pool) for _ in range(2))
    later.replay()
    assert two[1] == 4
    earlier.replay()
    assert (one[1] == 4, two[1] == 4) == (True, not shares)


@both
def test_a_replay_races_like_any_other_work(gpu, is_legal):
    x = numbers()
    (graph, _), (stream, aside) = captured(x.sum), beside()
    with aside:
        x.zero_()
    if is_legal:
        torch.cuda.current_stream().wait_stream(stream)
    with stopped(Race, is_legal):
        graph.replay()


def test_the_card_counts_its_memory_and_runs_out():
    with SimulatedGpu(memory_bytes=8192):
        kept = numbers(100)
        numbers(1024)
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (512, 4608)
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info() == (8192 - 512, 8192)
        assert torch.cuda.max_memory_allocated() == 4608
        with pytest.raises(torch.OutOfMemoryError):
            numbers(2048)
        del kept
        assert torch.empty(2048, device="cuda").cpu().isnan().all()


def test_another_thread_has_the_device_too(gpu):
    x, seen = numbers(), []
    with beside()[1]:
        thread = threading.Thread(
            target=lambda: seen.extend([(x + 1).is_cuda, torch.cuda.current_stream()])
        )
        thread.start()
        thread.join()
    assert seen == [True, torch.cuda.default_stream()]
