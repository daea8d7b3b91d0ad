"""Runs a list of stages on several threads, in one call that does not hold the GIL.

Each thread starts on its own share of a stage's tasks, which keeps its reads in order, and then
steals what is left of the others'. A stage ends when its tasks are done, not when every thread has
arrived, so a thread that is late or has lost its core is not waited for unless it holds a task.

On shared cores, then, a thread should lose its core between tasks. Linux notices that a thread's
turn is over at a timer tick, which nearly always falls within a task, or when it counts up the
thread's CPU time. So a thread that holds no task often asks for its CPU time. Unlike yielding, that
gives up nothing of a turn that is not over.
"""

import threading
import weakref
from queue import SimpleQueue
from time import CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfleet.kernels.cpu.attention import attend, merge
from warmfleet.kernels.cpu.coded import round_rows
from warmfleet.kernels.cpu.experts import (
    ADD_TASKS_PER_THREAD,
    GATE_TASKS_PER_THREAD,
    experts_add,
    experts_gate,
    route,
    sort_by_expert,
)
from warmfleet.kernels.cpu.linear import BAND_ROWS, embed, panel_address, project
from warmfleet.kernels.cpu.recurrence import recur
from warmfleet.kernels.cpu.rowwise import (
    activate,
    convert,
    norm,
    norm_add,
    pick,
    rotate_and_store,
    zeros,
)
from warmfleet.kernels.cpu.simd.native import (
    INT64,
    Pointer,
    Record,
    at,
    ceil_div,
    clock_ns,
    compiled,
    entry_point,
    fetch_add,
    observe,
    sleep_us,
    yield_core,
)
from warmfleet.kernels.cpu.stage import PASS, Op, Pass, Precision

MAX_TASK_ROWS = 16
# The spins outlast a running thread's usual task, since a yield gives a neighbour a whole turn.
NUM_SPINS, NUM_YIELDS = 100_000, 300
OFFER_INTERVAL_NS = 50_000  # How often a thread offers its core. An offer is one system call.


class Team:
    """The calling thread and its helpers, which sleep between runs."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(num_threads - 1)]
        for thread, inbox in enumerate(self._inboxes, start=1):
            threading.Thread(
                target=_help, args=(inbox, thread), name="kernels", daemon=True
            ).start()
            weakref.finalize(self, inbox.put, None)

    def run(
        self,
        stages: NDArray[np.void],
        step: Pass,
        precision: Precision,
        windowed: Pass | None = None,
    ) -> None:
        # For each stage: the tasks taken from each thread's share, and in the last row those done.
        counters = np.zeros((self.num_threads + 1, len(stages) + 8), np.int64)
        job = (
            stages,
            np.array([step, windowed] if windowed else [step], PASS),
            counters,
            precision,
        )
        for inbox in self._inboxes:
            inbox.put(job)
        _work(0, *job)


def _help(inbox: SimpleQueue[Any], thread: int) -> None:
    while job := inbox.get():
        _work(thread, *job)


@entry_point
def _work(thread: int, stages: Any, steps: Any, counters: Any, precision: Precision) -> None:
    num_threads, pitch = steps[0].num_threads, counters.shape[1]
    next_product, offered_ns = 0, clock_ns(CLOCK_MONOTONIC)
    for index in range(len(stages)):
        stage, taken = stages[index], at(np.int64(counters.ctypes.data), INT64) + index
        step = steps[stage.windowed]
        while next_product < len(stages) - 1 and (
            next_product <= index or stages[next_product].op != Op.PROJECT
        ):
            next_product += 1
        num_tasks, num_done, done = _count_tasks(stage, step), 0, taken + num_threads * pitch
        for turn in range(num_threads):
            owner = (thread + turn) % num_threads
            start, stop = num_tasks * owner // num_threads, num_tasks * (owner + 1) // num_threads
            while True:
                if clock_ns(CLOCK_MONOTONIC) - offered_ns > OFFER_INTERVAL_NS:
                    _offer_core(done, num_done)
                    num_done, offered_ns = 0, clock_ns(CLOCK_MONOTONIC)
                task = start + fetch_add(taken + owner * pitch, 1)
                if task >= stop:
                    break
                if stage.op == Op.PROJECT:
                    # Prefetch the next task's weights, or at the end the next product's.
                    after, its_task = stage, task + 1
                    if its_task == stop and stages[next_product].op == Op.PROJECT:
                        after = stages[next_product]
                        its_task = _count_tasks(after, step) * thread // num_threads
                    upcoming = panel_address(after, its_task)
                    project(stage, _count_rows(stage, step), task, upcoming, precision)
                else:
                    _do_task(stage, step, task, num_tasks, precision)
                num_done += 1
        _finish(done, num_done, num_tasks)


@compiled
def _count_rows(stage: Record, step: Record) -> int:
    return step.num_picked if stage.picked else step.num_rows


@compiled
def _count_tasks(stage: Record, step: Record) -> int:
    """This reads no buffer, since a late thread may call it after the stage has ended."""
    num_rows = _count_rows(stage, step)
    if stage.op == Op.PROJECT:
        return ceil_div(num_rows, BAND_ROWS) * stage.num_panels
    if stage.op == Op.ATTEND:
        return step.num_pieces * step.num_kv_heads
    if stage.op == Op.RECUR:
        return step.num_requests * stage.num_key_heads
    if stage.op == Op.SORT_BY_EXPERT:
        return 1
    if stage.op == Op.EXPERTS_GATE:
        return GATE_TASKS_PER_THREAD * step.num_threads
    if stage.op == Op.EXPERTS_ADD:
        return min(ADD_TASKS_PER_THREAD * step.num_threads, stage.num_panels)
    return max(ceil_div(num_rows, MAX_TASK_ROWS), min(num_rows, step.num_threads))


@compiled
def _do_task(stage: Record, step: Record, task: int, num_tasks: int, precision: Precision) -> None:
    num_rows = _count_rows(stage, step)
    if stage.op == Op.ATTEND:
        attend(stage, step, task, precision)
    elif stage.op == Op.RECUR:
        recur(stage, step, task, precision)
    elif stage.op == Op.SORT_BY_EXPERT:
        sort_by_expert(stage, num_rows)
    elif stage.op == Op.EXPERTS_GATE:
        experts_gate(stage, num_rows, task, num_tasks, precision)
    elif stage.op == Op.EXPERTS_ADD:
        experts_add(stage, num_rows, task, num_tasks, precision)
    else:
        for row in range(num_rows * task // num_tasks, num_rows * (task + 1) // num_tasks):
            _do_row(stage, step, row, precision)


@compiled
def _do_row(stage: Record, step: Record, row: int, precision: Precision) -> None:
    if stage.op == Op.NORM:
        norm(stage, step, row, precision)
    elif stage.op == Op.ROTATE_AND_STORE:
        rotate_and_store(stage, step, row, precision)
    elif stage.op == Op.ROUND:
        round_rows(stage, row, precision.operand)
    elif stage.op == Op.MERGE:
        merge(stage, step, row, precision)
    elif stage.op == Op.ROUTE:
        route(stage, row)
    elif stage.op == Op.EMBED:
        embed(stage, step, row, precision)
    elif stage.op == Op.PICK:
        pick(stage, step, row)
    elif stage.op == Op.NORM_ADD:
        norm_add(stage, row)
    elif stage.op == Op.ACTIVATE:
        activate(stage, row, precision)
    elif stage.op == Op.COPY:
        convert(stage, row, precision)
    elif stage.op == Op.ZEROS:
        zeros(stage, row)


@compiled
def _offer_core(done: Pointer, num_done: int) -> None:
    """Report our tasks, so that nobody waits for us, and leave the core if our turn is over."""
    fetch_add(done, num_done)
    clock_ns(CLOCK_THREAD_CPUTIME_ID)


@compiled
def _finish(done: Pointer, num_done: int, num_tasks: int) -> None:
    """Report our tasks and wait for the rest. A long wait gives the core to whoever needs it."""
    if num_done:
        fetch_add(done, num_done)
    tries = 0
    while observe(done) < num_tasks:
        tries += 1
        if tries > NUM_SPINS + NUM_YIELDS:
            sleep_us(50)
        elif tries > NUM_SPINS:
            yield_core()
