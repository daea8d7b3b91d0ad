"""For the reference: an example of each request, and what comes back."""

from typing import Any

from warmfleet.router.api.dialects.responses import ECHOED
from warmfleet.router.counting.stats import UsageRow

_HELLO = [{"role": "user", "content": "Hello"}]
EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": _HELLO, "max_tokens": 64},
    "/v1/completions": {"prompt": "The capital of France is", "max_tokens": 8},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 64},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages": {"messages": _HELLO, "max_tokens": 64},
    "/v1/messages/count_tokens": {"messages": _HELLO},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [100, 200]},
}
QUERIES = {
    "/usage": {
        "from": "The first day, in UTC, as YYYY-MM-DD. Absent: from the beginning.",
        "to": "The last day, which is included. Absent: to the present.",
        "tenant": "Only this tenant's rows. Naming another than one's own takes an operator.",
        "format": "`json`, the default, or `csv`.",
    }
}

_MODEL = "The served model's name."
_OBJECT = "The kind of this object."
_CREATED = "Seconds since 1970."
_LIMIT = "The most tokens of a prompt and its answer together."
_COMPLETION = {
    "id": "Names this reply.",
    "object": _OBJECT,
    "created": _CREATED,
    "model": _MODEL,
    "usage": "`prompt_tokens`, `completion_tokens` and `total_tokens`. `prompt_tokens_details` has "
    "`cached_tokens`, the `sources` of the prompt's tokens, and `first_uncached_message`, where "
    "the prompt left the cache. `completion_tokens_details` has `reasoning_tokens`.",
}
_CHOICES = (
    "The answers. Each has an `index`, {}, `logprobs`, a `finish_reason`, and a `stop_reason` "
    "that names the stop string."
)
_AS_ASKED = "As in the request, if that gave it or it has a default."
_RESPONSE = {
    "id": "Names this response. Keep it as secret as its text.",
    "object": _OBJECT,
    "created_at": _CREATED,
    "model": _MODEL,
    "status": "`completed`, or `incomplete` if a limit on tokens cut it.",
    "output": "Its items: reasoning, messages and calls.",
    "error": "Null, except in a stream's `response.failed`.",
    "incomplete_details": "Why it is incomplete, or null.",
    "usage": "`input_tokens` and `output_tokens`. `input_tokens_details` has `cached_tokens`, and "
    "`cache_write_tokens`, those that were computed and retained.",
    "prompt_cache_diagnostics": "The `sources` of the prompt's tokens, and why it missed the cache "
    "of `comparison_response_id`.",
    "store": "Whether it is kept, for later requests to name.",
    **dict.fromkeys(sorted({*ECHOED, "max_output_tokens", "tool_choice", "tools"}), _AS_ASKED),
}
_HEALTH = {"status": "`ok`."}
_USAGE_ROW = {
    "day": "In UTC. Null is the time before the ledger kept days.",
    "model": _MODEL,
    "tenant": "Whose use this is.",
    "requests": "Prompts that a worker admitted.",
    "prompt_tokens": "Their tokens, cached or not.",
    "cached_tokens": "Those of them that came from the cache.",
    "output_tokens": "Generated tokens.",
}
# The fields of each route's JSON.
REPLIES: dict[str, dict[str, str]] = {
    "POST /v1/chat/completions": _COMPLETION
    | {"choices": _CHOICES.format("a `message` with `content` and any reasoning and `tool_calls`")},
    "POST /v1/completions": _COMPLETION | {"choices": _CHOICES.format("its `text`")},
    "POST /v1/responses": _RESPONSE,
    "GET /v1/responses/{id}": _RESPONSE,
    "DELETE /v1/responses/{id}": {"id": "As in the path.", "object": _OBJECT, "deleted": "True."},
    "POST /v1/responses/input_tokens": {"object": _OBJECT, "input_tokens": "The prompt's length."},
    "POST /v1/messages": {
        "id": "Names this reply, for `diagnostics.previous_message_id`.",
        "type": _OBJECT,
        "role": "`assistant`.",
        "model": _MODEL,
        "content": "Its blocks: `thinking`, `text` and `tool_use`.",
        "stop_reason": "Why it ended, such as `end_turn`, `max_tokens` or `tool_use`.",
        "stop_sequence": "The stop string that ended it, or null.",
        "usage": "`output_tokens`, and the prompt in three parts: `cache_read_input_tokens` hit, "
        "`cache_creation_input_tokens` were computed and retained, and `input_tokens` is the rest.",
        "diagnostics": "Why the prompt missed the cache of `previous_message_id`.",
    },
    "POST /v1/messages/count_tokens": {"input_tokens": "The prompt's length."},
    "POST /tokenize": {
        "count": "How many tokens there are.",
        "max_model_len": _LIMIT,
        "tokens": "Their ids.",
        "token_strs": "Their texts, or null unless they were asked for.",
    },
    "POST /detokenize": {"prompt": "The text."},
    "GET /tokenizer_info": {
        "tokenizer_class": "Its class in `transformers`.",
        "vocab_size": "Token ids are below this.",
        "model_max_length": _LIMIT,
        "chat_template": "The template's Jinja source.",
        "bos_token": "The token that begins a text, or null.",
        "eos_token": "The token that ends a text, or null.",
        "pad_token": "The token for padding, or null.",
        "unk_token": "The token for unknown text, or null.",
    },
    "GET /v1/models": {
        "object": _OBJECT,
        "data": "A card for each name, with `id` and `max_model_len`. Each is also at "
        "`/v1/models/NAME`.",
    },
    "GET /health": _HEALTH,
    "GET /ping": _HEALTH,
    "POST /ping": _HEALTH,
    "GET /version": {"version": "The version's number."},
    "GET /stats": {
        "model": _MODEL,
        "block_size": "The tokens in a block of the cache.",
        "max_model_len": _LIMIT,
        "ledger_stale": "Redis does not work, so the totals may lag.",
        "ledger_partial": "This router is cut off, so another may have shown higher totals.",
        "time_s": _CREATED,
        "totals": "Requests, tokens by their source, endings, and `refusals` by status.",
        "tenants": "The same for each tenant.",
        "keys": "By tenant: each key's id, role, weight and limits. Null is no limit.",
        "viewer": "The `tenant` and `role` of the key that asked.",
        "router": "The router that answered.",
        "routers": "Each router's `id`, `pid` and `node`.",
        "workers": "Each worker's load and cache.",
        "wanted_workers": "The fewest workers that the fleet should have.",
        "state": "`starting`, `serving`, `short` of workers, or `down`.",
        "trouble": "Why there is no worker, if that is known.",
        "advice": "What would help, judged from recent traffic.",
    },
    "POST /reset_prefix_cache": {"success": "True."},
    "GET /usage": {name: _USAGE_ROW[name] for name in UsageRow.__annotations__},
}
_CHUNKS = "With `stream`: events of this form that each hold the next part, and then `[DONE]`."
# What comes back, where it is not just one object of those fields.
FORMS = {
    "/v1/chat/completions": f"JSON. {_CHUNKS} In these a choice has a `delta` for its `message`.",
    "/v1/completions": f"JSON. {_CHUNKS}",
    "/v1/responses": "JSON. With `stream`: OpenAI's events, from `response.created` to "
    "`response.completed`, `response.incomplete` or `response.failed`.",
    "/v1/messages": "JSON. With `stream`: Anthropic's events, from `message_start` to "
    "`message_stop`.",
    "/metrics": "Text in Prometheus's format.",
    "/usage": "A JSON list of rows, or CSV with the same columns. The header "
    "`x-warmfleet-ledger-stale` is `true` if Redis had no part in them.",
}

GENERATION_HEADERS = {
    "x-warmfleet-worker": "The worker that first admitted the request.",
    "x-warmfleet-ignored": "The parts of the request that were left out.",
    "x-warmfleet-unenforced": "The keywords of a schema that were not enforced.",
    **{
        f"x-ratelimit-{part}-{unit}": f"{meaning.format(unit)} Sent if the key has that limit."
        for unit in ("requests", "tokens")
        for part, meaning in (
            ("limit", "How many {} a minute the key may use."),
            ("remaining", "How many {} it may use now."),
            ("reset", "The time until its allowance of {} is whole again."),
        )
    },
}
ERROR_HEADERS = {"Retry-After": "With a 429 or a 503: the seconds to wait before trying again."}
ERRORS = {
    "400": "A bad field, or a prompt that is too long.",
    "401": "No valid key.",
    "403": "The key lacks the role.",
    "404": "An unknown model, route or stored response.",
    "408": "The body came too slowly.",
    "413": "The body is too large.",
    "422": "Several workers in a row were lost on this request.",
    "429": "The key is past one of its limits, or the queues are full.",
    "500": "The model computed NaN, or the server has a fault.",
    "503": "No worker is ready.",
    "504": "The deadline has passed.",
}
