"""What each field of a request means, by the class that declares it and its name in Python.

A field that is not here is described where it is declared.
"""

from pydantic import BaseModel

_MODELS_OWN = "Absent: as in the model's generation_config.json, or else"
_MAX_TOKENS = (
    "The most tokens to generate; 0 only caches the prompt. Absent: up to the context limit."
)
_LOWERED = f"{_MAX_TOKENS} A value above the room left is lowered to it."
_KIND = "Marks this kind of object."
_TOOL_NAME = "The tool's name."
_TOOL_DESCRIPTION = "Tells the model what the tool does."
_ARGUMENTS = "The JSON Schema of its arguments."
_STRICT_TOOL = "Hold its arguments to the schema, and refuse what cannot be enforced."
_DEFER = "Keep it out of the prompt until a tool search or an addition brings it in."
_CALL_ID = "Ties a call to its result."
_NAMESPACE = "The namespace that holds the tool, if any."
_SCHEMA = "The JSON Schema that the answer follows."
_FORMAT = "Plain text, any JSON object, or JSON that follows a schema."
_PARALLEL = "Whether one reply may make several calls."
_EFFORT = "Handed to the chat template as `reasoning_effort`."
_OTHER = "Any type that is not listed elsewhere is read as this one."
_OTHER_KIND = "Set by the server, to the type that was sent."
_IGNORED = "Ignored, and named in `x-warmfleet-ignored`."

MEANINGS: dict[str, dict[str, str]] = {
    # Every dialect
    "Options": {
        "stream": "Send the reply as server-sent events, as it is generated.",
        "n": "How many answers to each prompt. The prompt is computed and counted once.",
        "max_tokens": _MAX_TOKENS,
        "min_tokens": "Hold off end tokens and stop strings for this many tokens.",
        "temperature": f"Higher is more random, and 0 is greedy. {_MODELS_OWN} 1.",
        "top_p": f"Sample from the likeliest tokens that hold this probability. {_MODELS_OWN} 1.",
        "top_k": f"Sample from this many of the likeliest; 0 and -1 keep all. {_MODELS_OWN} all.",
        "min_p": f"Drop tokens below this share of the top probability. {_MODELS_OWN} 0.",
        "seed": "Makes sampling repeatable. Absent or -1: one is drawn.",
        "presence_penalty": "Taken once from the logit of each token generated so far.",
        "frequency_penalty": "Taken from a token's logit for each time that it was generated.",
        "repetition_penalty": f"Above 1, tokens seen before are less likely. {_MODELS_OWN} 1.",
        "logit_bias": "Maps token ids to a bias from -100 to 100, which is added to the logit.",
        "stop": "A string, or several, that ends the answer. Reasoning and calls are not searched.",
        "stop_token_ids": "More tokens that end the answer.",
        "ignore_eos": "Go on past the model's end tokens. Structured output still ends.",
        "include_stop_str_in_output": "Keep the stop string in the answer.",
        "skip_special_tokens": "Leave special tokens out of the text.",
        "priority": "Lower goes first. It orders only a tenant's own requests, and a key's "
        "`priority=` is the most urgent that it may be.",
        "timeout": "The request's deadline in seconds, within the server's own.",
        "cache_salt": "Only requests with the same salt share cached tokens.",
        "prompt_cache_options": "Asks for the prompt to be retained: evicted after others.",
        "prompt_cache_retention": "`24h` asks to retain the prompt for a day. The rest do nothing.",
    },
    "CacheOptions": {"ttl": "How long to retain it, such as `90s`, `30m` or `2h`, up to a day."},
    "TemplateFields": {"enable_thinking": "Switches thinking on or off, if the template can."},
    # Chat and text completions
    "OpenAIBody": {
        "stream_options": "What a stream says of usage.",
        "response_format": "Holds the answer to JSON.",
        "structured_outputs": "Holds the answer to one of `json`, `regex` and `choice`, which are "
        "as the `guided_` fields.",
        "guided_json": _SCHEMA,
        "guided_regex": "A regular expression that the whole answer matches.",
        "guided_choice": "The answer is one of these strings.",
    },
    "StreamOptions": {"include_usage": "Add a last chunk with `usage` and no choices."},
    "ResponseFormat": {"type": _FORMAT, "json_schema": "Needed for the type `json_schema`."},
    "NamedSchema": {"json_schema": _SCHEMA},
    "CompletionBody": {
        "prompt": "A text, a list of token ids, or a list of either. Each is answered.",
        "echo": "Begin each answer with its prompt, which is scored too if there are `logprobs`.",
        "logprobs": "List each token's logprob, with this many of the likeliest tokens.",
        "add_special_tokens": "Give a text the tokenizer's BOS. Token ids are taken as given.",
    },
    "Conversation": {
        "messages": "The conversation so far, oldest first.",
        "tools": 'What the model may call: `{"type": "function", "function": {"name", '
        '"description", "parameters", "strict"}}`, or a `custom` tool. Others are left out.',
        "tool_choice": "Whether the model may, must not or must call a tool. An object forces one, "
        '`{"type": "function", "function": {"name"}}`, or lists `allowed_tools`.',
        "parallel_tool_calls": _PARALLEL,
        "add_generation_prompt": "End the prompt with the opening of the assistant's turn.",
        "continue_final_message": "Leave the last message open, for the model to continue.",
    },
    "Message": {
        "role": "Who speaks. `developer` is read as `system`.",
        "content": 'A text, or parts such as `{"type": "text", "text"}`. A part with '
        "`prompt_cache_breakpoint` or `cache_control` asks to retain the chat up to this message.",
        "name": "The speaker's name, handed to the chat template.",
        "reasoning_content": "The thinking of an earlier reply, handed to the chat template.",
        "tool_calls": "The calls of an earlier reply, as they were returned.",
        "tool_call_id": "The call whose result this message is.",
    },
    "ChatBody": {
        "logprobs": "List the logprob of each token of the answer.",
        "top_logprobs": "And this many of the likeliest tokens beside each. Needs `logprobs`.",
    },
    "TokenizeBody": {
        "prompt": "A text to tokenize, in place of `messages`.",
        "add_special_tokens": "Give `prompt` the tokenizer's BOS.",
        "return_token_strs": "Also return each token's text.",
    },
    "DetokenizeBody": {"tokens": "The token ids to decode."},
    # Responses
    "ResponsesBody": {
        "input": "The conversation's items, oldest first. A string stands for one user message.",
        "instructions": "A system prompt. It is not taken over from a previous response.",
        "previous_response_id": "A stored response, whose items come before `input`.",
        "n": "Only one answer is made.",
        "max_tokens": _LOWERED,
        "tools": "What the model may call.",
        "tool_choice": "Whether the model may, must not or must call a tool, or which ones.",
        "parallel_tool_calls": _PARALLEL,
        "text": "The form of the answer.",
        "reasoning": "How much the model thinks.",
        "metadata": "Returned in the response, unchanged.",
    },
    "ResponseCacheOptions": {
        "comparison_response_id": "An earlier response, to learn why this prompt missed its cache.",
        "prewarm": "Only compute and cache the prompt.",
    },
    "TextConfig": {"format": "Holds the answer to JSON."},
    "TextFormat": {"type": _FORMAT, "name": "The model does not see it.", "json_schema": _SCHEMA},
    "ReasoningConfig": {"effort": f"{_EFFORT} `none` switches thinking off."},
    "Function": {
        "type": "`function`, `custom`, `namespace` or `tool_search`. Any other is left out.",
        "name": _TOOL_NAME,
        "description": _TOOL_DESCRIPTION,
        "parameters": _ARGUMENTS,
        "strict": _STRICT_TOOL,
        "format": "The grammar of a custom tool's input. It is shown to the model, not enforced.",
        "tools": "The tools of a namespace.",
        "execution": "Who runs a tool search. It is left out unless this is `client`.",
        "defer_loading": _DEFER,
    },
    "FunctionChoice": {
        "type": "`function` or `custom` forces one tool, and `allowed_tools` lists several.",
        "name": "The tool that is forced.",
        "namespace": _NAMESPACE,
        "mode": "Whether the model may or must call.",
        "tools": "The tools that are allowed.",
    },
    "MessageItem": {
        "type": "May be left out.",
        "role": "Who speaks. `developer` is read as `system`.",
        "content": "The message's parts. A string stands for one of text.",
    },
    "Part": {
        "type": "Such as `input_text` or `output_text`. An image or a file is not read.",
        "text": "The part's text.",
        "prompt_cache_breakpoint": "Asks to retain the prompt up to this message.",
    },
    "Breakpoint": {"ttl": "How long to retain it."},
    "ReasoningItem": {
        "type": _KIND,
        "content": "The thinking of an earlier reply.",
        "summary": "Read only if the other two give nothing.",
        "encrypted_content": "As this server returned it. Read if there is no `content`.",
    },
    "CallItem": {
        "type": _KIND,
        "call_id": _CALL_ID,
        "name": _TOOL_NAME,
        "namespace": _NAMESPACE,
        "arguments": "The call's arguments, as JSON text.",
    },
    "CustomCallItem": {
        "type": _KIND,
        "call_id": _CALL_ID,
        "name": _TOOL_NAME,
        "namespace": _NAMESPACE,
        "input": "The text that the tool was given.",
    },
    "SearchItem": {"type": _KIND, "call_id": _CALL_ID, "arguments": "What was searched for."},
    "ResultItem": {"type": _KIND, "call_id": _CALL_ID, "output": "The result, as text or parts."},
    "ToolsItem": {"type": _KIND, "call_id": _CALL_ID, "tools": "The tools that it brings in."},
    "ReferenceItem": {"type": "May be left out.", "id": "An output item of a stored response."},
    "OtherItem": {"type": _OTHER, "kind": _OTHER_KIND},
    # Messages
    "CountBody": {
        "messages": "The conversation so far. A final assistant turn is continued.",
        "system": "The system prompt. A string stands for one text block.",
        "tools": "What the model may call.",
        "tool_choice": "Whether the model may, must not or must call a tool.",
        "thinking": "Switches thinking on or off, if the template can.",
        "output_config": "The answer's form, and the effort spent on it.",
        "container": _IGNORED,
        "context_management": _IGNORED,
        "mcp_servers": _IGNORED,
    },
    "MessagesBody": {
        "n": "Only one answer is made.",
        "max_tokens": _LOWERED,
        "stop": "Strings that end the answer. Thinking and calls are not searched.",
        "output_format": "The older place of `output_config.format`.",
        "diagnostics": "Asks why this prompt missed the cache of an earlier one.",
    },
    "Diagnostics": {"previous_message_id": "The `id` of the earlier reply."},
    "Cacheable": {"cache_control": "Asks to retain the prompt up to here: evicted after others."},
    "CacheControl": {"ttl": "How long to retain it."},
    "OutputConfig": {"effort": _EFFORT, "format": "Holds the answer to JSON."},
    "OutputFormat": {"type": _KIND, "json_schema": _SCHEMA},
    "Tool": {
        "type": "A tool of any type but `custom` is left out.",
        "name": _TOOL_NAME,
        "description": _TOOL_DESCRIPTION,
        "input_schema": _ARGUMENTS,
        "strict": _STRICT_TOOL,
        "defer_loading": _DEFER,
    },
    "ToolChoice": {
        "type": "The model may call, must call any tool, must call the named one, or must not.",
        "name": "The tool that the type `tool` forces.",
        "disable_parallel_tool_use": "Allow at most one call in a reply.",
    },
    "Turn": {"role": "Who speaks.", "content": "Its blocks. A string stands for one of text."},
    "TextBlock": {"type": _KIND, "text": "The block's text."},
    "ThinkingBlock": {"type": _KIND, "thinking": "The thinking of an earlier reply."},
    "ToolUseBlock": {"type": _KIND, "id": _CALL_ID, "name": _TOOL_NAME, "input": "Its arguments."},
    "ToolResultBlock": {
        "type": _KIND,
        "tool_use_id": _CALL_ID,
        "content": "The result, as text or blocks.",
        "is_error": "The model then reads `Error: ` in front of it.",
    },
    "ToolReferenceBlock": {"type": _KIND, "tool_name": "The deferred tool that it brings in."},
    "ToolChangeBlock": {"type": "Whether a tool comes or goes.", "tool": "That tool."},
    "ToolChange": {"name": _TOOL_NAME, "definition": "The tool, if `tools` does not list it."},
    "OtherBlock": {
        "type": _OTHER,
        "kind": _OTHER_KIND,
        "title": "Put in front of the block's text.",
        "source": "A document. It is read if its type is `text` or `content`.",
        "content": "Read if it is all text.",
    },
}


def meaning_of(model: type[BaseModel], name: str) -> str:
    """That of the nearest class that has one for this field."""
    known = (MEANINGS.get(base.__name__, {}).get(name) for base in model.__mro__)
    return next(filter(None, known), model.model_fields[name].description or "")
