"""Reads traces in Mooncake's format: one JSON object for each request."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import orjson

MOONCAKE_BLOCK_SIZE = 512
MAX_TRACE_CHARS = 512 * 2**20
MAX_LINE_CHARS = 8 * 2**20
MAX_TOKENS = 2**22  # In one prompt, one output or one block.
MAX_TIMESTAMP_MS = 10**13
MAX_MARKS = 64


class TraceError(ValueError):
    """The file is not a usable trace. The message says where and why."""


class TraceRequest(NamedTuple):
    time_s: float  # Since the first request.
    num_prompt_tokens: int
    num_output_tokens: int
    ids: list[int]  # One for each block of the prompt, a partial last block included.
    output_ids: Sequence[int] = ()  # The whole blocks after those.
    has_answer: bool = False  # Whether ids cover the answer too, as in a recording.
    marks: Sequence[int] = ()  # Where the router asked for states, if that was recorded.


class Trace(NamedTuple):
    """Requests in order of time. Ids are renumbered from 0, and each names a whole prefix."""

    block_size: int
    requests: list[TraceRequest]


def read_trace(path: Path | str, block_size: int | None = None) -> Trace:
    """`block_size` is for files that do not state theirs; the default is Mooncake's."""
    requests: list[TraceRequest] = []
    prefixes: dict[tuple[int, int | str], int] = {}
    for number, line in _lines(Path(path)):
        try:
            record = _parse(line)
            block_size = _block_size(record, block_size)
            requests.append(_request(record, block_size, prefixes))
        except ValueError as error:
            raise TraceError(f"{path}, line {number}: {error}") from None
    if block_size is None or not requests:
        raise TraceError(f"{path} has no requests")
    requests.sort(key=lambda request: request.time_s)
    start_s = requests[0].time_s
    return Trace(block_size, [r._replace(time_s=r.time_s - start_s) for r in requests])


def deal_conversations(trace: Trace, num_tenants: int) -> list[int]:
    """Give each request a tenant's number. New conversations go to the tenants in turn.

    A request continues the conversation whose last whole block lies deepest in its own prompt.
    """
    turns, owners = cycle(range(num_tenants)), []
    tips: dict[int, int] = {}  # Each conversation's tenant, by that block
    for request in trace.requests:
        tip = next((block for block in reversed(request.ids) if block in tips), None)
        owners.append(next(turns) if tip is None else tips.pop(tip))
        if num_whole := request.num_prompt_tokens // trace.block_size:
            tips[request.ids[num_whole - 1]] = owners[-1]
    return owners


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    num_chars = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                num_chars += len(line)
                if len(line) > MAX_LINE_CHARS:
                    raise TraceError(f"{path}, line {number}: over {MAX_LINE_CHARS >> 20} MiB long")
                if num_chars > MAX_TRACE_CHARS:
                    raise TraceError(f"{path} is over {MAX_TRACE_CHARS >> 20} MiB; split it")
                if line.strip():
                    yield number, line
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not UTF-8 text; unpack it or save it as UTF-8") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def _parse(line: str) -> dict[str, Any]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        raise ValueError(
            f"expected one JSON object on each line ({error.msg}, at column {error.pos + 1})"
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object on each line, not {_show(record)}")
    return record


def _block_size(record: dict[str, Any], known: int | None) -> int:
    if record.get("block_size") is None:
        return known or MOONCAKE_BLOCK_SIZE
    stated = _whole_number(record, "block_size", 1)
    if known not in (None, stated):
        raise ValueError(f"block_size is {stated}, but the trace is being read with {known}")
    return stated


def _request(
    record: dict[str, Any], block_size: int, prefixes: dict[tuple[int, int | str], int]
) -> TraceRequest:
    time_s = _number(record, "timestamp", 0, MAX_TIMESTAMP_MS) / 1000
    num_prompt_tokens = _whole_number(record, "input_length", 1)
    num_output_tokens = _whole_number(record, "output_length", 0)
    ids = _ids(record, "hash_ids")
    num_blocks = -(-num_prompt_tokens // block_size)
    if len(ids) != num_blocks:
        raise ValueError(
            f"{num_prompt_tokens} tokens in blocks of {block_size} need {num_blocks} hash_ids, "
            f"not {len(ids)}; if the blocks have another size, give --block-size"
        )
    has_answer = record.get("output_hash_ids") is not None
    output_ids = _ids(record, "output_hash_ids") if has_answer else []
    parent, numbered = -1, []
    for block in ids + output_ids:
        parent = prefixes.setdefault((parent, block), len(prefixes))
        numbered.append(parent)
    ids, output_ids = numbered[:num_blocks], numbered[num_blocks:]
    marks = _marks(record, num_prompt_tokens)
    lengths = num_prompt_tokens, num_output_tokens
    return TraceRequest(time_s, *lengths, ids, output_ids, has_answer, marks)


def _marks(record: dict[str, Any], num_prompt_tokens: int) -> Sequence[int]:
    marks = record.get("marks") or ()
    is_list = isinstance(marks, list | tuple) and len(marks) <= MAX_MARKS
    if not is_list or not all(type(at) is int and 0 <= at <= num_prompt_tokens for at in marks):
        raise ValueError(f"marks must list at most {MAX_MARKS} positions within the prompt")
    return marks


def _field(record: dict[str, Any], name: str) -> Any:
    if name not in record:
        raise ValueError(f"{name} is missing")
    return record[name]


def _number(record: dict[str, Any], name: str, low: int, high: int) -> float:
    value = _field(record, name)
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low} to {high:,}, not {_show(value)}")
    return value


def _whole_number(record: dict[str, Any], name: str, low: int) -> int:
    value = _number(record, name, low, MAX_TOKENS)
    if value != int(value):
        raise ValueError(f"{name} must be a whole number, not {value}")
    return int(value)


def _ids(record: dict[str, Any], name: str) -> list[Any]:
    ids = _field(record, name)
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise ValueError(f"{name} must be a list of 64-bit integers or strings, not {_show(ids)}")
    return ids


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        odd = (item for item in value if type(item) not in (int, str))
        return next((f"a list that holds a {type(item).__name__}" for item in odd), "a list")
    return orjson.dumps(value).decode()[:40]
