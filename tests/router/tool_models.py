"""The test model's tokenizer under a template for each tool format, with that format's tokens."""

import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import AddedToken, Tokenizer

from warmfleet.router.text.model import ServedModel

HERMES = (Path(__file__).parents[2] / "configs" / "hermes.jinja").read_text()

THINKING = (
    HERMES.replace(
        '~ (message.content or "") }}',
        r"""}}
    {{- "<think>\n" ~ message.reasoning_content ~ "\n</think>\n\n" if message.reasoning_content }}
    {{- message.content }}""",
    )
    + r"""
{{- "<think>\n" if think_first }}
{{- "<think>\n\n</think>\n\n" if enable_thinking is false }}"""
)

LLAMA3 = r"""
{{- "<|im_start|>system\nFunctions: " ~ tools | tojson ~ "<|im_end|>" if tools }}
{%- for message in messages %}
    {{- "<|im_start|>" ~ ("ipython" if message.role == "tool" else message.role) ~ "\n" }}
    {%- if "tool_calls" not in message %}
        {{- message.content }}
    {%- elif message.tool_calls | length != 1 and not several %}
        {{- raise_exception("one call a turn") }}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {{- "; " if not loop.first }}
        {{- {"name": call.function.name, "parameters": call.function.arguments} | tojson }}
    {%- endfor %}
    {{- "<|im_end|>" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }}"""

MISTRAL = r"""
{%- macro short(id) %}
    {{- id if id | length == 9 and id.isalnum() else raise_exception("bad call id") }}
{%- endmacro %}
{{- "[AVAILABLE_TOOLS]" ~ tools | tojson ~ "[/AVAILABLE_TOOLS]" if tools }}
{%- for message in messages %}
    {%- if "tool_calls" in message %}
        {{- "[TOOL_CALLS] [" }}
        {%- for call in message.tool_calls %}
            {{- ", " if not loop.first }}
            {{- dict(call.function, id=short(call.id)) | tojson }}
        {%- endfor %}
        {{- "]<|im_end|>" }}
    {%- elif message.role == "tool" %}
        {{- "[TOOL_RESULTS]" ~ short(message.tool_call_id) ~ message.content ~ "[/TOOL_RESULTS]" }}
    {%- elif message.role == "assistant" %}
        {{- message.content ~ "<|im_end|>" }}
    {%- else %}
        {{- "[INST]" ~ message.content ~ "[/INST]" }}
    {%- endif %}
{%- endfor %}"""

# A template, its added tokens, and whether those are special.
VARIANTS = {
    "hermes": (HERMES, [], False),
    "thinking": (THINKING, ["<tool_call>", "</tool_call>", "<think>", "</think>"], False),
    "llama3": ("{%- set several = true %}" + LLAMA3, ["<|python_tag|>"], True),
    "mistral": (MISTRAL, ["[TOOL_CALLS]", "[/INST]", "[/TOOL_RESULTS]"], True),
}

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
}
CLOCK = {"name": "get_time", "parameters": {"type": "object", "properties": {}}}
SPECS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


@cache
def load_variant(model_folder, variant):
    template, markers, special = VARIANTS[variant]
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, special=special, normalized=False) for text in markers])
    with TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save(str(folder / "tokenizer.json"))
        shutil.copy(model_folder / "generation_config.json", folder)
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
        return ServedModel.load(folder, variant, template)


def write_calls(variant, *calls):
    """What a model of this kind writes for some (name, arguments) pairs."""
    key = "parameters" if variant == "llama3" else "arguments"
    objects = [json.dumps({"name": name, key: value}, ensure_ascii=False) for name, value in calls]
    if variant == "llama3":
        return "; ".join(objects)
    if variant == "mistral":
        return f"[TOOL_CALLS] [{', '.join(objects)}]"
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)
