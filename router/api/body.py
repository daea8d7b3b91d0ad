"""Reads a request's JSON, and says what is wrong with it."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.types import Receive

from warmfleet.router.api.access import CLIENT_LEFT
from warmfleet.router.api.limits import MAX_BODY_BYTES, MAX_BRACKETS, MAX_NESTING, MAX_UPLOAD_S
from warmfleet.router.backend import Refusal
from warmfleet.router.text.long_json import MAX_JSON_VALUES, TooManyValues, load_json

Model = TypeVar("Model", bound=BaseModel)

READ_AHEAD_BYTES = 2**20  # What the server may have taken from a socket beyond what was asked for.
UNPACED_BYTES = 2**16


async def read_body(
    receive: Receive,
    content_length: bytes,
    hold: Callable[[int], None] = lambda size: None,
    take_turn: Callable[[], Awaitable[None]] | None = None,
) -> bytes:
    """`hold` is told how many bytes may have come so far, and may refuse.

    A long body awaits `take_turn` before each of its parts.
    """
    too_large = f"The request's body is larger than {MAX_BODY_BYTES} bytes."
    announced = float(content_length) if content_length.isdigit() else None
    if announced and announced > MAX_BODY_BYTES:
        raise Refusal(413, too_large)
    parts, size = [b""], 0
    try:
        async with asyncio.timeout(MAX_UPLOAD_S):
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise Refusal(CLIENT_LEFT, "The client has left.")
                part = message.get("body", b"")
                # Tiny parts are joined, since each object costs far more than a byte.
                parts.append(parts.pop() + part if len(parts[-1]) < 1024 else part)
                if (size := size + len(part)) > MAX_BODY_BYTES:
                    raise Refusal(413, too_large)
                if not message.get("more_body"):
                    hold(size)
                    return b"".join(parts)
                is_paced = take_turn is not None and size > UNPACED_BYTES
                hold(int(min(size + READ_AHEAD_BYTES * is_paced, announced or inf)))
                if take_turn and is_paced:
                    await take_turn()
    except TimeoutError:
        raise Refusal(408, f"The request's body took over {MAX_UPLOAD_S} s to arrive.") from None


def parse_body(body: bytes, model: type[Model]) -> Model:
    """orjson refuses NaN, invalid UTF-8 and lone surrogates, and reads huge integers as floats."""
    num_brackets = body.count(b"[") + body.count(b"{")
    if num_brackets > MAX_BRACKETS:
        raise Refusal(400, f"The request's body has more than {MAX_BRACKETS} opening brackets.")
    try:
        data = load_json(body.removeprefix(BOM_UTF8), getattr(model, "max_values", MAX_JSON_VALUES))
    except TooManyValues as error:
        raise Refusal(400, f"The request's body is too large: {error}.") from None
    except ValueError as error:
        raise Refusal(400, f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise Refusal(400, "The request's body must be a JSON object.")
    if num_brackets > MAX_NESTING:
        _check_nesting(data)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise _explain(error) from None


def _check_nesting(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise Refusal(400, f"The request's JSON is nested more than {MAX_NESTING} levels deep.")


def _explain(error: ValidationError) -> Refusal:
    """Name the field, and leave out its value. Of a union's errors, the deepest says the most."""
    errors = error.errors(include_url=False, include_input=False, include_context=False)
    worst = max(errors, key=lambda found: len(found["loc"]))
    # The location also names the members of unions, in brackets or as bare types.
    steps = [
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
        for step in worst["loc"]
        if isinstance(step, int) or ("[" not in step and step not in ("str", "int"))
    ]
    param = "".join(steps).removeprefix(".") or None
    problem = worst["msg"].removeprefix("Value error, ")[:300]
    return Refusal(400, f"`{param}`: {problem}." if param else f"{problem}.", param=param)
