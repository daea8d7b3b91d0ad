"""The routes that generate nothing: the tokenizer, the model's card, health and figures."""

import time
from importlib import metadata
from typing import Any, ClassVar

from pydantic import Field

from warmfleet.router.api import limits
from warmfleet.router.api.dialects.chat import Conversation, Message
from warmfleet.router.api.dialects.completions import TokenIds
from warmfleet.router.api.dialects.openai import token_name
from warmfleet.router.api.http import Call, Route
from warmfleet.router.api.prompts import check_tokens, encode_plain
from warmfleet.router.api.query import Body
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.stats import Stats

STARTED_AT = int(time.time())


class TokenizeBody(Conversation):
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="For `prompt` only.")
    return_token_strs: bool = False


class DetokenizeBody(Body):
    max_values: ClassVar[int] = 2 * limits.MAX_TOKENIZED

    tokens: TokenIds = Field(max_length=limits.MAX_TOKENIZED)


async def tokenize(call: Call, body: TokenizeBody) -> dict[str, Any]:
    """Tokenize `prompt`, or `messages` as a chat completion would."""
    if (body.prompt is None) == (not body.messages):
        raise Refusal(400, "Send either `prompt` or `messages`.", param="prompt")
    if body.prompt is None:
        tokens = await call.tokenize(await call.translate(body.chat))
    else:
        arguments = (call.model, body.prompt, limits.MAX_TOKENIZED, body.add_special_tokens)
        tokens = (await call.compute(encode_plain, *arguments)).tokens
    names = None
    if body.return_token_strs:
        data = call.model.vocabulary.data
        names = await call.compute(lambda: [token_name(data[token]) for token in tokens])
    return {
        "count": len(tokens),
        "max_model_len": call.backend.max_model_len,
        "tokens": tokens,
        "token_strs": names,
    }


async def detokenize(call: Call, body: DetokenizeBody) -> dict[str, Any]:
    """The text of token ids, special tokens included."""
    await call.translate(check_tokens, call.model, body.tokens, "tokens")
    return {"prompt": await call.compute(call.model.vocabulary.decode, body.tokens)}


async def tokenizer_info(call: Call) -> dict[str, Any]:
    """The tokenizer's special tokens and the chat template."""
    tokenizer = call.model.tokenizer
    return {
        "tokenizer_class": type(tokenizer).__name__,
        "vocab_size": call.model.vocab_size,
        "model_max_length": call.backend.max_model_len,
        "chat_template": tokenizer.chat_template,
        **{
            name: getattr(tokenizer, name)
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        },
    }


async def model_card(call: Call, name: str | None = None) -> dict[str, Any]:
    """The served model."""
    return {
        "id": name or call.model.name,
        "object": "model",
        "created": STARTED_AT,
        "owned_by": "warmfleet",
        "max_model_len": call.backend.max_model_len,
    }


async def list_models(call: Call) -> dict[str, Any]:
    """The served model, under each of its names."""
    return {"object": "list", "data": [await model_card(call, name) for name in call.model.names]}


async def version(call: Call) -> dict[str, Any]:
    """warmfleet's own version."""
    return {"version": metadata.version("warmfleet")}


async def health(call: Call) -> dict[str, Any]:
    """200 while requests can be served, and 503 otherwise."""
    if not call.backend.healthy:
        trouble = getattr(call.backend, "trouble", "")  # A back end need not know why.
        raise Refusal(503, f"The workers are not ready. {trouble}".strip(), retry_after_s=1)
    return {"status": "ok"}


async def metrics(call: Call) -> None:
    """The whole cluster's figures, for Prometheus."""
    await call.respond(await call.backend.metrics(), "text/plain; version=0.0.4; charset=utf-8")


async def stats(call: Call) -> Stats:
    """Totals, routers and workers. Only an operator sees other tenants and the workers."""
    tenant, role = call.caller.tenant, call.caller.role
    figures = await call.backend.stats(None if role == "operator" else tenant)
    return {**figures, "viewer": {"tenant": tenant, "role": role}}


async def reset_prefix_cache(call: Call) -> dict[str, Any]:
    """Empty every tier of every worker's cache."""
    await call.backend.reset_cache()
    return {"success": True}


ROUTES = [
    Route("POST", "/tokenize", tokenize, TokenizeBody),
    Route("POST", "/detokenize", detokenize, DetokenizeBody),
    Route("GET", "/tokenizer_info", tokenizer_info),
    Route("GET", "/v1/models", list_models),
    Route("GET", "/health", health, roles=None),
    Route("GET", "/ping", health, roles=None),
    Route("POST", "/ping", health, roles=None),
    Route("GET", "/version", version, roles=None),
    Route("GET", "/metrics", metrics, roles=("metrics", "operator")),
    Route("GET", "/stats", stats, roles=("user", "metrics", "operator")),
    Route("POST", "/reset_prefix_cache", reset_prefix_cache, roles=("operator",)),
]
