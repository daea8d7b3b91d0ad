"""The command lines and config files of `vllm serve`, read by `warmfleet serve`."""

import shlex

import pytest
from typer.testing import CliRunner

from warmfleet.cluster import cli
from warmfleet.cluster.local import launch
from warmfleet.cluster.settings import SetupError, parse_settings


@pytest.fixture
def read(monkeypatch):
    started = []
    monkeypatch.setattr(launch, "serve", started.append)

    def read(line):
        result = CliRunner().invoke(cli.app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started.pop().model_dump(exclude_defaults=True), result.output

    return read


def test_a_typical_command_line_carries_over(read):
    values, output = read(
        "--trust-remote-code org/m --served-model-name a b c --enable-auto-tool-choice"
        " --tool-call-parser qwen3_coder --reasoning_parser qwen3 -dp 2 -tp 1 --dtype half"
        " --max_model_len=32k --max-num-seqs 8 --max-num-batched-tokens 2K --kv-cache-dtype auto"
        " --no-enable-log-requests --enable-prefix-caching --limit-mm-per-prompt.image 0"
        """ --default-chat-template-kwargs '{"enable_thinking": false}' --api-key k1 k2"""
    )
    assert values == {
        "model": "org/m",
        "served_model_name": "a",
        "model_aliases": ["b", "c"],
        "tool_format": "qwen-xml",
        "workers": 2,
        "dtype": "float16",
        "max_model_len": 32000,
        "max_running": 8,
        "max_batch_tokens": 2048,
        "default_chat_template_kwargs": {"enable_thinking": False},
        "api_key": ["k1", "k2"],
    }
    assert output.startswith("Ignoring vLLM's --trust-remote-code, --enable-auto-tool-choice")


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--model org/m --max-model-len auto", {}),
        ("org/m --max-model-len -1", {}),
        ("--served-model-name a org/m", {"served_model_name": "a"}),
        ("--api-key k org/m --no_kv_pull", {"api_key": ["k"], "kv_pull": False}),
        ("org/m -tp 2 -q int4", {"tensor_parallel_size": 2, "quantization": "int4"}),
        ("org/m --kv-cache-dtype fp8_e4m3 --quantization None", {"kv_cache_dtype": "fp8"}),
        ("--enforce-eager org/m", {"enforce_eager": True}),
        ("org/m --enforce_eager=True", {"enforce_eager": True}),
        ("org/m --enforce-eager=false", {}),
        ("org/m --enforce-eager --no-enforce-eager", {}),
        ("--no-store-responses org/m", {"store_responses": False}),
        ("org/m --default-chat-template-kwargs.a 1", {"default_chat_template_kwargs": {"a": 1}}),
    ],
)
def test_each_way_to_write_it_finds_the_model(read, line, values):
    assert read(line) == ({"model": "org/m", **values}, "")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-pp 2", "--pipeline-parallel-size is not supported: .* --tensor-parallel-size"),
        ("--quantization bitsandbytes", "it is fp8, int8 or int4"),
        ("--kv-cache-dtype fp8_e5m2", "kv_cache_dtype: .* 'auto' or 'fp8'"),
        ("-tp 0", "tensor_parallel_size: .* greater than or equal to 1"),
        ("--enable-lora", "merge the adapter"),
        ("--no-enable-prefix-caching", "cache_prompt: false"),
        ("--tool-call-parser pythonic", "Leave it out to go by the chat template"),
        ("--hf-token hunter2", "set HF_TOKEN"),
        ("--enable-sleep-mode", "no setting 'enable-sleep-mode'. Leave it out"),
        ("--wrokers 2", "Did you mean workers"),
        ("--enforce-eager=maybe", "--enforce-eager takes no value but true or false"),
        ("--port", "--port needs a value"),
    ],
)
def test_the_rest_is_refused_with_what_to_do(read, line, advice):
    with pytest.raises(SetupError, match=advice) as caught:
        read(f"org/m {line}")
    assert "hunter2" not in str(caught.value)


def test_a_config_file_s_keys_carry_over_alike():
    theirs = {"served-model-name": ["a", "b"], "tensor-parallel-size": 1, "enforce-eager": True}
    ours = {"served_model_name": "a", "model_aliases": ["b"], "max_model_len": 8192}
    theirs["trust-remote-code"] = ours["enforce_eager"] = True
    assert parse_settings(theirs | {"max-model-len": "8K"}) == parse_settings(ours)
