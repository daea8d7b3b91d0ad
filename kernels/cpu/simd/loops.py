"""Loops and switches, for code that is written in LLVM instructions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from warmfleet.kernels.cpu.simd.native import I64, ceil_div


@contextmanager
def repeat(code: Any, count: Any) -> Iterator[Any]:
    """Emit a loop of at least one turn. Unrolled, it would run out of registers."""
    before, body = code.block, code.append_basic_block("turn")
    code.branch(body)
    code.position_at_end(body)
    index = code.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    following, after = code.add(index, I64(1)), code.append_basic_block("repeated")
    index.add_incoming(following, code.block)
    branch = code.cbranch(code.icmp_signed("<", following, count), body, after)
    hint = code.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(code.module, [], name=str(len(code.module.metadata)))
    loop.operands = (loop, hint)  # LLVM knows a loop's hints by their naming themselves first.
    branch.set_metadata("llvm.loop", loop)
    code.position_at_end(after)


@contextmanager
def each_group(code: Any, width: Any, group_size: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Emit a loop that gives each group's index, start and size. The last may be short."""
    with repeat(code, ceil_div(code, width, group_size)) as index:
        start = code.mul(index, group_size)
        rest = code.sub(width, start)
        yield index, start, code.select(code.icmp_signed("<", rest, group_size), rest, group_size)


def each_count(code: Any, number: Any, limit: int) -> Iterator[int]:
    """Emit a switch. What is emitted in each turn runs if `number` is that count, from 1 up."""
    done = code.append_basic_block("switched")
    switch = code.switch(number, done)
    for count in range(1, limit + 1):
        case = code.append_basic_block(f"count{count}")
        switch.add_case(I64(count), case)
        code.position_at_end(case)
        yield count
        code.branch(done)
    code.position_at_end(done)
