"""Reads the keys of a `quantization_config`. A value that is wrong is refused with its key."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from warmfleet.worker.model.formats.scheme import WHOLE

Declaration = Mapping[str, Any]
Selector = str | re.Pattern[str]  # Of modules: see `Rule`.


def typed(options: Declaration, key: str, kind: type, default: Any) -> Any:
    value = options.get(key)
    if value is not None and type(value) is not kind:
        wanted = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
        raise ValueError(f"{key} must be {wanted.get(kind, 'an integer')}, not {value!r:.60}")
    return default if value is None else value


def one_of(options: Declaration, key: str, supported: Iterable[Any], default: Any = None) -> Any:
    given, supported = default if options.get(key) is None else options[key], list(supported)
    value = given.lower() if isinstance(given, str) else given
    if value not in supported:
        problem = f"{key} is missing" if given is None else f"{key} {given!r:.60} is not supported"
        raise ValueError(f"{problem}; it can be {', '.join(map(str, supported))}")
    return supported[supported.index(value)]


def refuse(options: Declaration, *keys: str) -> None:
    if key := next(filter(options.get, keys), None):
        raise ValueError(f"{key} is not supported")


def group_size(options: Declaration, default: int) -> int:
    if (size := typed(options, "group_size", int, default)) <= 0 and size != -1:
        raise ValueError(f"group_size must be positive, or -1 for a whole row, not {size}")
    return WHOLE if size == -1 else size


def block_size(options: Declaration, key: str) -> tuple[int, int] | None:
    if (given := options.get(key)) is None:
        return None
    # The first versions of compressed-tensors wrote "128x128".
    if not (sides := re.fullmatch(r"\[?([1-9]\d*)(?:, |x)([1-9]\d*)\]?", str(given))):
        raise ValueError(f"{key} must be two positive integers, not {given!r:.60}")
    return int(sides[1]), int(sides[2])


def listed_names(options: Declaration, *keys: str) -> Iterator[str]:
    for key in keys:
        for name in typed(options, key, list, []):
            if not isinstance(name, str):
                raise ValueError(f"{key} must list modules by name, not {name!r:.60}")
            yield name


def name_or_pattern(name: str) -> Selector:
    """Some publishers write `layers.*.mlp` and some `.*mlp.*`. Both work as regular expressions."""
    if re.fullmatch(r"[\w.]*", name):
        return name.strip(".")
    return regex(rf"(.*\.)?({name.removeprefix('re:').lstrip('*')})(\.|$)")


def regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression ({error})") from error
