"""Tool calls over HTTP, in each format and each dialect."""

import json

import pytest

from tests.router.agent_clients import AGENTS
from tests.router.scripted import Scripted, serve
from tests.router.tool_models import VARIANTS, load_variant, write_calls

TURNS = [
    [("get_weather", {"city": "Zürich 😀", "days": 3})],
    [("get_time", {})],
    [("get_weather", {"city": 'a "}" </tool_call'}), ("get_weather", {"city": "東京"})],
    [("get_time", {})],
    [],
]


@pytest.fixture(scope="module", params=VARIANTS)
def served(request, model_folder):
    model = load_variant(model_folder, request.param)
    backend = Scripted(model)
    with serve(backend, model) as url:
        yield request.param, backend, url


def script(variant, calls):
    """A reply's reasoning and text, and all that the model writes."""
    reasoning = "Let me see." if variant == "thinking" else ""
    text = "Take a coat." if not calls else "Checking." if variant == "hermes" else ""
    parts = [text, write_calls(variant, *calls) if calls else ""]
    thought = f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""
    return reasoning, text, thought + "\n".join(filter(None, parts))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", AGENTS)
def test_each_turn_of_a_tool_loop_extends_the_last_and_hits(served, dialect, stream):
    variant, backend, url = served
    backend.reset()
    agent, earlier = AGENTS[dialect](url, variant), []
    for calls in TURNS:
        reasoning, text, written = script(variant, calls)
        backend.say(written)
        reply = agent.turn(stream)
        assert (reply.reasoning, reply.text, reply.cut) == (reasoning, text, False)
        assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == calls
        job = backend.jobs[-1]
        assert job.sampling.grammar is None and reply.prompt_tokens == len(job.tokens)
        assert job.tokens[: len(earlier)] == earlier and reply.cached_tokens >= len(earlier)
        generated = backend.replies[0]
        if variant == "mistral" and calls:  # Its template adds an id before a call's last brace.
            first_call = write_calls(variant, calls[0])
            generated = generated[: len(backend.model.tokenizer.encode(first_call)) - 3]
        earlier = [*job.tokens, *generated]


def test_every_dialect_makes_the_same_prompt(served):
    variant, backend, url = served
    backend.reset()
    for make_agent in AGENTS.values():
        make_agent(url, variant).turn(stream=False)
    assert len({tuple(job.tokens) for job in backend.jobs}) == 1


@pytest.mark.parametrize("dialect", AGENTS)
def test_call_cut_at_any_length_streams_as_it_reads_whole(served, dialect):
    variant, backend, url = served
    arguments = {"city": "Zürich 😀", "days": 3, "notes": ["one", "two", "three", "four", "five"]}
    reasoning, text, written = script(variant, [("get_weather", arguments)])
    backend.reset(written)
    backend.tokens_per_read = 3
    agent = AGENTS[dialect](url, variant)
    # The cut is the same for all dialects, so the two that only reword it try fewer lengths.
    for length in range(1, 41, 1 if dialect == "chat" or variant == "thinking" else 13):
        replies = []
        for stream in (False, True):
            agent.reset()
            replies.append(agent.turn(stream, max_tokens=length))
        whole, streamed = replies
        assert whole[:4] == streamed[:4] and whole.cut
        assert text.startswith(whole.text) and reasoning.startswith(whole.reasoning)
        assert not whole.calls  # A client could run half of a command.
    agent.reset()
    ((name, start),) = agent.turn(True, max_tokens=40, extra_body={"tool_stream": True}).calls
    assert name == "get_weather" and start.startswith('{"city": "Z')


@pytest.mark.parametrize(
    ("dialect", "required", "named"),
    [
        ("chat", "required", {"type": "function", "function": {"name": "get_time"}}),
        ("responses", "required", {"type": "function", "name": "get_time"}),
        ("anthropic", {"type": "any"}, {"type": "tool", "name": "get_time"}),
    ],
)
def test_forcing_a_call_adds_a_grammar_and_keeps_the_prompt(served, dialect, required, named):
    variant, backend, url = served
    backend.reset(write_calls(variant, ("get_time", {}), ("get_time", {})))
    agent, num_calls = AGENTS[dialect](url, variant), []
    for options in ({}, {"tool_choice": required}, {"tool_choice": named}):
        agent.reset()
        num_calls.append(len(agent.turn(False, **options).calls))
    assert num_calls == [2, 2, 1]
    assert len({tuple(job.tokens) for job in backend.jobs}) == 1
    auto, any_call, one_call = (job.sampling.grammar for job in backend.jobs)
    assert auto is None and "get_weather" in any_call
    assert "get_time" in one_call and "get_weather" not in one_call
