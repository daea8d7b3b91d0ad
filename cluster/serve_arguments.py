"""Rewrites the arguments of `warmfleet serve`, which may be those of `vllm serve`."""

import json
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from warmfleet.cluster import vllm_settings
from warmfleet.cluster.settings import Settings, SetupError, canonical

# vLLM takes several values after these, and we take the second flag once for each further one.
LISTS = {"served_model_name": "--model-aliases", "api_key": "--api-key"}
SWITCHES = {name for name, field in Settings.model_fields.items() if field.annotation is bool}


def translate(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our own arguments, and those of vLLM's flags that were dropped as harmless."""
    words, dropped = deque(arguments), list[str]()
    ours, models = list[str](), list[str]()
    extras: list[tuple[str, str]] = []  # A flag, and one of the further values of a list.
    variables = {}
    while words:
        word = words.popleft()
        flag, has_value, value = word.partition("=")
        flag, _, member = flag.partition(".")
        name = vllm_settings.SHORT_FLAGS.get(flag, flag.lstrip("-").replace("-", "_"))
        switch = name.removeprefix("no_")
        if word == "--":
            models += words
            break
        if not word.startswith("-"):
            models.append(word)
        elif name == "help" or switch in SWITCHES:
            ours.append(_switch(switch, switch == name, value) if has_value else _dashed(word))
        elif switch in vllm_settings.SWITCHES:
            canonical(switch, value if has_value else switch == name)
            dropped.append(flag)
        else:
            if not has_value and not words:
                canonical(flag.lstrip("-"), None)
                raise SetupError(f"{flag} needs a value.")
            value = value if has_value else words.popleft()
            setting = name if name == "config" else canonical(name, value)
            if setting is None:
                dropped.append(flag)
            elif setting == "model":
                models.append(value)
            elif member and setting == "default_chat_template_kwargs":
                variables[member] = _json_or_text(value)
                ours.append(f"--default-chat-template-kwargs={json.dumps(variables)}")
            else:
                ours.append(f"--{_dashed(setting)}={value}")
            while (name in LISTS or name == "cudagraph_capture_sizes") and _is_value_next(words):
                extras.append((LISTS.get(name, ""), words.popleft()))
    if extras and not models:  # As in `--served-model-name NAME MODEL`.
        models.append(extras.pop()[1])
    ours += [f"{flag}={value}" for flag, value in extras if flag]
    return [*ours, "--", *models], dropped


def _dashed(flag: str) -> str:
    return flag.replace("_", "-")


def _switch(name: str, is_plain: bool, value: str) -> str:
    """Our spelling of a switch that was given a value, as in `--enforce-eager=false`."""
    try:
        is_on = TypeAdapter(bool).validate_python(value) == is_plain
    except ValidationError:
        raise SetupError(f"--{_dashed(name)} takes no value but true or false.") from None
    return _dashed(f"--{name}" if is_on else f"--no-{name}")


def _is_value_next(words: deque[str]) -> bool:
    return bool(words) and not words[0].startswith("-")


def _json_or_text(value: str) -> object:
    with suppress(ValueError):
        return json.loads(value)
    return value
