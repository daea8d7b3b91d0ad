"""JSON that is read and written in slices equals JSON that is read and written whole."""

import json
from random import Random

import orjson
import pytest

from warmfleet.router.text import long_json
from warmfleet.router.text.long_json import TooManyValues, dump_in_parts, load_json

SCALARS = [0, -1.5, True, None, "", "a,b", '"', "\\", '\\"]', "}{:", "é\n", "\\\\" * 9, "long" * 9]


def any_value(random, depth=0):
    members = range(random.randrange(5)) if depth < 4 else ()
    match random.randrange(3):
        case 0:
            return [any_value(random, depth + 1) for _ in members]
        case 1:
            return {str(random.choice(SCALARS)): any_value(random, depth + 1) for _ in members}
    return random.choice(SCALARS)


def outcome(load, data):
    try:
        return orjson.dumps(load(data))
    except ValueError:
        return "refused"


@pytest.mark.parametrize("slice_bytes", [7, 40])
def test_any_text_sound_or_damaged_is_read_as_orjson_reads_it(monkeypatch, slice_bytes):
    monkeypatch.setattr(long_json, "WHOLE_BYTES", 0)
    monkeypatch.setattr(long_json, "SLICE_BYTES", slice_bytes)
    random = Random(slice_bytes)
    texts = [b'{"a":1,"b":2,"a":[1,2,3,4,5]}', b"[1,2,3,4,]", b"[,1,2,3,4]", b"1,2", b"  "]
    for _ in range(150):
        text = json.dumps(any_value(random), indent=random.choice([None, 1])).encode()
        at, other = random.randrange(len(text)), bytes([random.choice(b'[]{},:"\\1 ')])
        texts += [text, text[:at] + other + text[at:], text[:at] + text[at + 1 :]]
    for text in texts:
        assert outcome(load_json, text) == outcome(orjson.loads, text), text


def test_orjson_never_gets_more_than_a_slice_of_many_values(monkeypatch):
    value, sizes, loads = {"prompt": [list(range(70_000))] * 3}, [], orjson.loads
    monkeypatch.setattr(orjson, "loads", lambda text: sizes.append(len(text)) or loads(text))
    assert load_json(orjson.dumps(value)) == value
    assert max(sizes) <= long_json.SLICE_BYTES + 2


def test_values_are_limited_and_commas_in_strings_are_not():
    with pytest.raises(TooManyValues):
        load_json(orjson.dumps([0] * 300_000))
    assert load_json(orjson.dumps(",:" * 300_000)) == ",:" * 300_000


def test_generators_are_written_as_lists_and_only_when_their_turn_comes():
    asked = []

    def batches(*lists):
        for batch in lists:
            asked.append(batch)
            yield batch

    inner = {"b": batches([], [1, 2], [], [3]), "\0": batches()}
    parts = dump_in_parts({"a": batches([inner], ["\0"]), "z": 0})
    head = next(parts)
    assert not asked
    expected = {"a": [{"b": [1, 2, 3], "\0": []}, "\0"], "z": 0}
    assert head + b"".join(parts) == orjson.dumps(expected)
