"""The routes of OpenAI's Responses dialect, which may name what earlier ones stored."""

from typing import Any

from pydantic import TypeAdapter

from warmfleet.router.api.dialects.diagnosis import Fingerprint
from warmfleet.router.api.dialects.responses import ResponseWriter
from warmfleet.router.api.dialects.responses_body import MAX_ITEMS, ResponsesBody
from warmfleet.router.api.dialects.responses_items import Item, ReferenceItem
from warmfleet.router.api.dialects.stored import Shelf, new_secret, secret_in
from warmfleet.router.api.http import Call, Route
from warmfleet.router.api.query import Query
from warmfleet.router.backend import Refusal

ITEM: TypeAdapter[Item] = TypeAdapter(Item)
ITEMS = TypeAdapter(list[Item])


async def create_response(call: Call, body: ResponsesBody) -> None:
    """Answer a conversation in OpenAI's Responses dialect, and store it unless told not to."""
    shelf, secret = _shelf(call), new_secret()
    await _recall(call, shelf, body)
    # Each stored response holds the whole conversation, so that it outlives those before it.
    sealed_input = None
    if body.store and shelf.exists:
        items = (ITEM.dump_python(item, exclude_unset=True) for item in body.input)
        sealed_input = await call.compute(shelf.seal, secret, "input", ([it] for it in items))
        call.portion.hold("stored", len(sealed_input.data))
    query, writer = await call.compute(_read_response, call, body, secret)
    call.portion.hold("repeated", writer.num_bytes)

    async def store() -> None:
        assert sealed_input is not None
        last = writer.last_body
        await shelf.keep(
            secret, sealed_input, response=last | {"output": []}, output=last["output"]
        )

    await call.answer(query, writer, store if sealed_input else None)


def _read_response(call: Call, body: ResponsesBody, secret: str) -> tuple[Query, ResponseWriter]:
    query, chat, toolbox = body.read()
    keys = (call.commons.secret, call.caller.namespace)
    fingerprint = Fingerprint(secret, chat, body.cache_salt, *keys)
    return query, ResponseWriter(call, body, fingerprint, toolbox)


async def count_input_tokens(call: Call, body: ResponsesBody) -> dict[str, Any]:
    """Count the tokens of the prompt that /v1/responses would make of this body."""
    await _recall(call, _shelf(call), body)
    _, chat, _ = await call.compute(body.read)
    return {"object": "response.input_tokens", "input_tokens": len(await call.tokenize(chat))}


async def get_response(call: Call) -> dict[str, Any]:
    """A stored response, as it was first returned."""
    shelf = _shelf(call)
    if (parts := await _find(shelf, call.path_id, "output")) is None:
        raise shelf.missing("Response", call.path_id, 404, None)
    return parts["response"] | {"output": parts["output"]}


async def delete_response(call: Call) -> dict[str, Any]:
    """Delete a stored response. Those that followed it keep their own copy of its items."""
    shelf = _shelf(call)
    if await _find(shelf, call.path_id) is None:
        raise shelf.missing("Response", call.path_id, 404, None)
    await shelf.delete(secret_in(call.path_id))
    return {"id": call.path_id, "object": "response.deleted", "deleted": True}


def _shelf(call: Call) -> Shelf:
    return Shelf(call.vault, call.caller.namespace, call.portion)


async def _find(shelf: Shelf, response_id: str, *more_parts: str) -> dict[str, Any] | None:
    secret = secret_in(response_id)
    parts = (await shelf.find([secret], "response", *more_parts)).get(secret)
    return parts if parts and parts["response"]["id"] == response_id else None


async def _recall(call: Call, shelf: Shelf, body: ResponsesBody) -> None:
    """Put the items that a request names in their places."""
    earlier_id = body.previous_response_id
    ids = [item.id for item in body.input if type(item) is ReferenceItem]
    if not earlier_id and not ids:
        return
    items: list[Any] = []
    if earlier_id:
        if (parts := await _find(shelf, earlier_id, "input", "output")) is None:
            raise shelf.missing("Previous response", earlier_id, 400, "previous_response_id")
        items = [*parts["input"], *parts["output"]]
    found = await shelf.find(list(filter(None, dict.fromkeys(map(secret_in, ids)))), "output")
    stored = {item["id"]: item for parts in found.values() for item in parts["output"]}
    if lost := [item_id for item_id in ids if item_id not in stored]:
        raise shelf.missing("Item", lost[0], 404, "input")
    if len(set(ids)) < len(ids):  # A small request could otherwise stand for a huge one.
        raise Refusal(400, "`input` refers to the same item twice.", param="input")
    items += [stored[item.id] if type(item) is ReferenceItem else item for item in body.input]
    if len(items) > MAX_ITEMS:
        raise Refusal(400, f"A conversation may have at most {MAX_ITEMS} items.", param="input")
    body.input = await call.translate(ITEMS.validate_python, items)


ROUTES = [
    Route("POST", "/v1/responses", create_response, body=ResponsesBody),
    Route("POST", "/v1/responses/input_tokens", count_input_tokens, body=ResponsesBody),
    Route("GET", "/v1/responses/{id}", get_response),
    Route("DELETE", "/v1/responses/{id}", delete_response),
]
