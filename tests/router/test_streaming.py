import asyncio
import json
import socket
import threading

import openai
import pytest

from tests.harness import wait_until
from tests.router.scripted import Scripted, serve
from warmfleet.router.api import answering
from warmfleet.router.api.app import build_app
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Refusal
from warmfleet.router.text.model import ServedModel

HELLO = [{"role": "user", "content": "Hello"}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
TOOL_TEMPLATE = """{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor -%}
<|im_end|>{% endfor %}<|im_start|>{# A reply may <think> first. #}"""


def chat(client, **fields):
    return client.chat.completions.create(model="org/smol", messages=HELLO, **fields)


def joined(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.mark.parametrize("tokens_per_read", [1, 3])
@pytest.mark.parametrize(
    ("reply", "stop", "text", "num_tokens"),
    [
        ("one two three four five", ["wo thr"], "one t", 3),
        ("one two one two three", ["two three"], "one two one ", 5),
        ("one two", ["two three"], "one two", 3),
        ("one two three", ["three", "e t", "", "x", "y"], "on", 2),
        ("one two", "one", "", 1),
    ],
)
def test_a_stop_string_never_leaks_and_a_near_miss_is_flushed(
    client, backend, tokens_per_read, reply, stop, text, num_tokens
):
    backend.say(reply)
    backend.tokens_per_read = tokens_per_read
    whole = chat(client, stop=stop, logprobs=True)
    chunks = list(chat(client, stop=stop, **WITH_USAGE))
    assert whole.choices[0].message.content == joined(chunks) == text
    assert "".join(entry.token for entry in whole.choices[0].logprobs.content) == text
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == chunks[-1].usage.completion_tokens == num_tokens
    assert [stream.num_counted for stream in backend.streams] == [num_tokens] * 2
    assert backend.streams[0].stopped == ([] if text == reply else [0])


def test_a_stop_string_can_be_kept_and_waits_for_min_tokens(client, backend):
    backend.say("a, b, c, d")
    extra = {"include_stop_str_in_output": True, "min_tokens": 3}
    assert chat(client, stop=",", extra_body=extra).choices[0].message.content == "a, b,"


def test_characters_split_over_tokens_arrive_whole_at_every_cut(client, backend, smol):
    text = "🦜漢字 ok 👩‍🔬"
    backend.say(text)
    num_tokens = len(smol.tokenizer.encode(text))
    assert num_tokens > len(text)
    for max_tokens in range(1, num_tokens + 2):
        chunks = list(
            chat(client, stream=True, logprobs=True, top_logprobs=2, max_tokens=max_tokens)
        )
        scores = [chunk.choices[0].logprobs for chunk in chunks]
        entries = [entry for score in scores if score for entry in score.content]
        assert text.startswith(joined(chunks))
        assert b"".join(bytes(entry.bytes) for entry in entries) == joined(chunks).encode()
        assert all(len(e.top_logprobs) == 2 and "\ufffd" not in e.token for e in entries)
    assert joined(chunks) == text and len(entries) == num_tokens


@pytest.mark.parametrize("include_usage", [True, False])
@pytest.mark.parametrize("body", [{"messages": HELLO}, {"prompt": ["a", "b"], "n": 2}])
def test_usage_has_one_chunk_of_its_own_and_only_on_request(http, body, include_usage):
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    options = {"stream": True, "stream_options": {"include_usage": include_usage}}
    *frames, done, rest = http.post(path, json=body | options).text.split("\n\n")
    chunks = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    assert (done, rest) == ("data: [DONE]", "")
    expected = chunks[-1:] if include_usage else []
    assert [chunk for chunk in chunks if not chunk["choices"]] == expected
    assert [chunk for chunk in chunks if chunk.get("usage")] == expected


def test_the_role_comes_with_the_first_token_and_usage_can_be_continuous(client):
    chunks = list(chat(client, stream=True, stream_options={"continuous_usage_stats": True}))
    first = chunks[0].choices[0].delta
    assert (first.role, first.content) == ("assistant", "Hello")
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4]


def test_the_stream_helper_rebuilds_every_choice(client):
    with client.chat.completions.stream(model="org/smol", messages=HELLO, n=3) as stream:
        final = stream.get_final_completion()
    assert [choice.message.content for choice in final.choices] == ["Hello there."] * 3


def test_a_refusal_is_a_status_before_the_first_token_and_an_event_after_it(client, backend):
    backend.read_refusal = Refusal(504, "The deadline has passed.")
    with pytest.raises(openai.APIStatusError) as raised:
        chat(client, stream=True)
    assert raised.value.status_code == 504
    backend.reads_before_refusal = 1
    stream = chat(client, stream=True)
    assert next(stream).choices[0].delta.content == "Hello"
    with pytest.raises(openai.APIError, match="deadline"):
        next(stream)


@pytest.fixture(scope="module")
def tool_model(model_folder):
    return ServedModel.load(model_folder, "org/smol", TOOL_TEMPLATE)


def test_a_tool_choice_narrows_the_grammar_and_leaves_the_prompt_alone(tool_model):
    tools = [{"type": "function", "function": {"name": name}} for name in ("rain", "snow")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    backend = Scripted(tool_model)
    with serve(backend, tool_model) as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        for choice in ("required", tools[0], allowed):
            chat(client, tools=tools, tool_choice=choice)
    assert all("rain" in job.sampling.grammar for job in backend.jobs)
    assert ["snow" in job.sampling.grammar for job in backend.jobs] == [True, False, False]
    assert len({tuple(job.tokens) for job in backend.jobs}) == 1


def test_a_tool_call_cut_at_any_length_is_the_same_streamed_and_leaks_no_markup(tool_model):
    arguments = '{"city": "Zürich", "days": [1, 2, 3]}'
    call = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "weather"}}]
    backend = Scripted(tool_model, [f"<think>Hm.</think>Sure.\n{call}"])
    with serve(backend, tool_model) as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        for max_tokens in [*range(1, 41), 100]:
            whole = chat(client, tools=tools, max_tokens=max_tokens).choices[0]
            chunks = list(chat(client, tools=tools, max_tokens=max_tokens, stream=True))
            deltas = [chunk.choices[0].delta for chunk in chunks]
            parts = [call.function for delta in deltas for call in delta.tool_calls or ()]
            calls = [call.function for call in whole.message.tool_calls or ()]
            assert joined(chunks) == (whole.message.content or "")
            assert "Sure.".startswith(joined(chunks))
            assert [part.name for part in parts if part.name] == [call.name for call in calls]
            assert "".join(p.arguments for p in parts) == "".join(c.arguments for c in calls)
            assert all(arguments.startswith(call.arguments) for call in calls)
            reason = "tool_calls" if max_tokens == 100 else "length"
            assert whole.finish_reason == chunks[-1].choices[0].finish_reason == reason
    assert (calls[0].arguments, whole.message.reasoning_content) == (arguments, "Hm.")


@pytest.mark.parametrize("delay_s", [0.01, 600], ids=["after the first token", "before it"])
def test_clients_that_leave_close_their_streams(http, backend, delay_s):
    backend.say("word " * 4000)
    backend.delay_s = delay_s
    connections = []
    for index in range(40):
        prompts = ["a", "b"][: 1 + index // 20]
        body = json.dumps({"prompt": prompts, "stream": index % 2 == 0})
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        connections.append(socket.create_connection((http.base_url.host, http.base_url.port)))
        connections[-1].sendall((head + body).encode())
    wait_until(lambda: len(backend.streams) == 60)
    wait_until(lambda: delay_s > 1 or all(stream.num_counted for stream in backend.streams))
    for connection in connections:
        connection.close()
    wait_until(lambda: all(stream.num_closes for stream in backend.streams))
    assert all(stream.outputs[0] for stream in backend.streams)


async def call(app, body, send, leave=None):
    """Drive the application as a server would, with full control over the client's pace."""
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        if messages:
            return messages.pop()
        await (leave or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
    await app(scope, receive, send)


@pytest.fixture
def app(backend, smol):
    return build_app(backend, smol, Keyring())


async def test_slow_readers_delay_nobody_else_and_lose_nothing(app, backend):
    text = " word" * 50
    backend.say(text)
    others_are_done = asyncio.Event()

    async def read(is_slow):
        frames = []

        async def send(message):
            if is_slow and frames:
                await others_are_done.wait()
            frames.extend(message.get("body", b"").split(b"\n\n")[:-1])

        await call(app, {"prompt": "a", "stream": True}, send)
        return "".join(json.loads(frame[6:])["choices"][0]["text"] for frame in frames[:-1])

    slow = asyncio.gather(*(read(True) for _ in range(8)))
    assert await asyncio.gather(*(read(False) for _ in range(24))) == [text] * 24
    assert sum(stream.num_reads == 2 for stream in backend.streams) == 8  # Nothing piles up here.
    others_are_done.set()
    assert await slow == [text] * 8


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("fails", [True, False])
async def test_a_stream_is_closed_before_the_last_bytes(app, backend, stream, fails):
    backend.read_refusal, backend.reads_before_refusal = Refusal(503, "Gone."), 2 if fails else 99
    closes = []

    async def send(message):
        if message["type"] == "http.response.body" and not message.get("more_body"):
            closes.append(backend.streams[0].num_closes)

    await call(app, {"prompt": "a", "stream": stream}, send)
    assert closes == [1]


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
async def test_a_request_that_the_server_cancels_leaves_no_stream_or_task(app, backend, prompt):
    backend.delay_s = 600
    task = asyncio.create_task(call(app, {"prompt": prompt}, None))
    while len(backend.streams) < len(prompt):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert [stream.num_closes for stream in backend.streams] == [1] * len(prompt)


async def test_a_long_prompt_stalls_nobody_and_is_dropped_if_its_client_leaves(
    app, backend, monkeypatch
):
    encode, release, leave = answering.encode_plain, threading.Event(), asyncio.Event()

    def encode_slowly(model, prompt, *rest):
        assert prompt == "short" or release.wait(20)
        return encode(model, prompt, *rest)

    async def send(message):
        pass

    monkeypatch.setattr(answering, "encode_plain", encode_slowly)
    long = asyncio.create_task(call(app, {"prompt": "word " * 4000}, send, leave))
    await call(app, {"prompt": "short"}, send)
    assert not long.done()
    leave.set()
    await long
    release.set()
    assert [len(job.tokens) for job in backend.jobs] == [1]
