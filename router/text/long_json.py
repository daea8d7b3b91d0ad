"""Reads and writes long JSON a little at a time.

orjson holds the GIL for the whole of a call, so on a thread too it would stop the event loop.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson

from warmfleet.router.threads import stop_if_abandoned

WHOLE_BYTES = 2**19  # A text of this size is read in one call, and cannot pass the next two limits.
MAX_JSON_MEMBERS = 2**17
MAX_JSON_VALUES = 2**18
MAX_LEVELS = 100
SLICE_BYTES = 2**17
HOLE = b"\0"  # JSON never holds this byte.


class TooManyValues(ValueError):
    """Merely to copy or to free so many objects would hold the GIL for long."""


def load_json(data: bytes, max_values: int = MAX_JSON_VALUES) -> Any:
    """Equal to `orjson.loads`. Raises ValueError."""
    if len(data) <= WHOLE_BYTES:
        return orjson.loads(data)
    values = _LongText(data, max_values).members(0, len(data), 0, b"[]")
    if len(values) != 1:
        raise ValueError("it must be one value")
    return values[0]


def dump_in_parts(value: Any, is_batch: bool = False) -> Iterator[bytes]:
    """The JSON of a value in which a generator of lists stands for one long list."""
    long_lists: list[Iterable[list[Any]]] = []

    def leave_hole(batches: Iterable[list[Any]]) -> orjson.Fragment:
        long_lists.append(batches)
        return orjson.Fragment(b"[%b]" % HOLE)

    text = orjson.dumps(value, default=leave_hole)
    head, *tails = (text[1:-1] if is_batch else text).split(HOLE)
    yield head
    for batches, tail in zip(long_lists, tails, strict=True):
        for index, batch in enumerate(filter(None, batches)):
            yield b"," if index else b""
            yield from dump_in_parts(batch, is_batch=True)
        yield tail


class _LongText:
    """Cuts each long array or object at its own commas, and has orjson read the runs between."""

    def __init__(self, data: bytes, max_values: int) -> None:
        self._data = data
        self._depths = bytearray()  # For each byte, the brackets that are open after it.
        self._commas = bytearray()  # One more than that at a comma between values, and else 0.
        escape, in_string, depth, num_members, num_values = b"", False, 0, 0, 0
        for at in range(0, len(data), SLICE_BYTES):
            stop_if_abandoned()
            text = escape + data[at : at + SLICE_BYTES]
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(escape) :]
            chars = np.frombuffer(text, np.uint8)
            quoted = np.logical_xor.accumulate(chars == ord('"')) ^ in_string
            bare = chars * ~quoted
            curly = bare | 32  # This bit turns a square bracket into a curly one.
            steps = (curly == ord("{")).astype(np.int32) - (curly == ord("}"))
            depths, commas = steps.cumsum(dtype=np.int32) + depth, bare == ord(",")
            if depths.min() < 0 or depths.max() > MAX_LEVELS:
                raise ValueError("its brackets do not match, or are nested too deeply")
            num_members += int(np.count_nonzero(bare == ord(":")))
            num_values += int(np.count_nonzero(commas))
            if num_members > MAX_JSON_MEMBERS:
                raise TooManyValues(f"its objects have more than {MAX_JSON_MEMBERS} members in all")
            if num_values > max_values:
                raise TooManyValues(f"it has more than {max_values} values")
            self._depths += depths.astype(np.uint8).tobytes()
            self._commas += ((depths + 1) * commas).astype(np.uint8).tobytes()
            escape = b"\\" if text.endswith(b"\\") else b""
            in_string, depth = bool(quoted[-1]), int(depths[-1])
        if in_string or depth:
            raise ValueError("it ends too early")

    def members(self, first: int, stop: int, depth: int, brackets: bytes) -> Any:
        """The array or object whose members lie between two places."""
        whole, start = orjson.loads(brackets), first
        while start <= stop:
            stop_if_abandoned()
            reach = start + SLICE_BYTES
            end = stop if stop <= reach else self._commas.rfind(depth + 1, start, reach)
            if end >= 0:
                run = _load_run(self._data[start:end], brackets, start)
            else:
                end = end if (end := self._commas.find(depth + 1, start, stop)) >= 0 else stop
                run = self._long_member(start, end, depth, brackets)
            if not run and (start, end) != (first, stop):
                raise ValueError(f"a value is missing near byte {start}")
            (whole.update if isinstance(whole, dict) else whole.extend)(run)
            start = end + 1
        return whole

    def _long_member(self, start: int, end: int, depth: int, brackets: bytes) -> Any:
        """Read it with its own array or object left empty, and then fill that."""
        data, opener = self._data, self._depths.find(depth + 1, start, end)
        if opener < 0:
            return _load_run(data[start:end], brackets, start)
        closer = self._depths.find(depth, opener)
        run = _load_run(data[start : opener + 1] + data[closer:end], brackets, start)
        inner = self.members(opener + 1, closer, depth + 1, bytes([data[opener], data[closer]]))
        return dict.fromkeys(run, inner) if isinstance(run, dict) else [inner]


def _load_run(text: bytes, brackets: bytes, start: int) -> Any:
    try:
        return orjson.loads(b"".join([brackets[:1], text, brackets[1:]]))
    except orjson.JSONDecodeError as error:
        raise ValueError(f"{error.msg} near byte {start + error.pos}") from None
