"""`warmfleet bench` and `warmfleet status` against the real application, and odd servers."""

import json
import socket
from random import Random

import pytest
import typer
from aiohttp import web
from aiohttp.test_utils import TestServer as OddServer
from typer.testing import CliRunner

from tests.router.reporting import Reporting, cluster_stats, worker_stats
from tests.router.scripted import serve, shared_length
from warmfleet.cluster.commands import status
from warmfleet.cluster.commands.bench import loads
from warmfleet.cluster.commands.bench.client import MAX_EVENT_BYTES, TimedReply, connect
from warmfleet.cluster.commands.bench.command import bench
from warmfleet.cluster.commands.bench.report import summarize
from warmfleet.cluster.commands.remote import Remote
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Refusal, Sources
from warmfleet.router.text.model import ServedModel

SMALL = ["--requests", 4, "--prompt-tokens", 20, "--output-tokens", 6, "--seed", 1]


@pytest.fixture(scope="module")
def model(model_folder):
    return ServedModel.load(model_folder, "small")


@pytest.fixture
def backend(model):
    return Reporting(model, [loads.words(Random(0), 10)])


@pytest.fixture
def url(backend, model):
    with serve(backend, model) as url:
        yield url


def run(*arguments, key=None):
    app = typer.Typer()
    app.command()(bench)
    app.command()(status.status)
    return CliRunner().invoke(
        app,
        [str(argument) for argument in arguments],
        env={"COLUMNS": "140", "WARMFLEET_API_KEY": key},
    )


def measure(*arguments):
    result = run("bench", "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["results"][0]


def test_tokens_are_counted_from_usage_however_they_are_chunked(url, backend):
    backend.tokens_per_read = 4
    figures = measure(url, *SMALL)
    assert (figures["requests"], figures["failures"]) == (4, 0)
    assert (figures["prompt_tokens"], figures["output_tokens"]) == (80, 24)


def test_every_word_is_one_token(model):
    tokens = model.tokenizer.encode("".join(loads.WORDS), add_special_tokens=False)
    assert len(tokens) == len(loads.WORDS)


def test_a_shared_prefix_is_hit_by_all_but_the_first(url):
    figures = measure(url, *SMALL, "--load", "shared-prefix", "--prefix-tokens", 100)
    assert figures["hit_rate"] == 300 / 480


def test_each_turn_extends_the_last_prompt_and_its_answer(url, backend):
    figures = measure(url, *SMALL, "--load", "multi-turn", "--turns", 3, "--concurrency", 1)
    assert figures["requests"] == 12
    for earlier, later in [backend.streams[0:2], backend.streams[1:3]]:
        assert later.sources.cached == len(earlier.job.tokens) + 6


def test_a_second_run_sends_new_prompts_unless_it_has_the_same_seed(url):
    assert measure(url, *SMALL[:-2])["hit_rate"] < 0.2
    assert measure(url, *SMALL[:-2])["hit_rate"] < 0.2
    measure(url, *SMALL)
    assert measure(url, *SMALL)["hit_rate"] == 19 / 20


@pytest.mark.parametrize("shrink", [1, 4])
def test_a_trace_keeps_its_lengths_sharing_and_times(url, backend, tmp_path, shrink):
    lines = [
        {"timestamp": 0, "input_length": 1100, "output_length": 8, "hash_ids": [0, 1, 2]},
        {"timestamp": 3000, "input_length": 1536, "output_length": 0, "hash_ids": [0, 1, 3]},
    ]
    path = tmp_path / "trace.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    figures = measure(url, "--trace", path, "--speed", 10, "--shrink", shrink, "--seed", 1)
    first, second = backend.jobs
    assert (len(first.tokens), len(second.tokens)) == (1100 // shrink, 1536 // shrink)
    assert shared_length(first.tokens, second.tokens) == 1024 // shrink
    assert (first.sampling.max_tokens, second.sampling.max_tokens) == (8 // shrink, 1)
    assert figures["duration_s"] > 0.2


def test_arrivals_come_at_the_rate_asked_for():
    sessions = list(loads.at_rate(Random(0), [loads.Session([""], 1)] * 5000, 50))
    assert sessions[-1].start_s == pytest.approx(100, rel=0.05)


def test_two_servers_get_the_same_traffic_and_each_its_own_key(model):
    first, second = Reporting(model), Reporting(model)
    with (
        serve(first, model, Keyring.parse("one")) as first_url,
        serve(second, model, Keyring.parse("two")) as second_url,
    ):
        typed = [f"{first_url}/v1/", second_url.removeprefix("http://")]
        result = run("bench", *typed, *SMALL, "--api-key", "one", "--api-key", "two")
        refused = run("bench", *typed, *SMALL, "--api-key", "one")
    assert ["Requests", "4", "4", "1.00×"] in [line.split() for line in result.stdout.splitlines()]
    assert len(first.jobs) == 4  # The refused run sent nothing.
    assert sorted(job.tokens for job in first.jobs) == sorted(job.tokens for job in second.jobs)
    assert (refused.exit_code, "--api-key" in refused.stderr) == (1, True)


def test_the_environments_key_goes_to_the_first_server_only(model):
    with serve(Reporting(model), model, Keyring.parse("one")) as url:
        assert run("status", url, "--json", key="one").exit_code == 0
        assert run("bench", url, *SMALL, key="one").exit_code == 0
        assert run("bench", url, *SMALL, "--api-key", "one", key="two").exit_code == 0
        assert "needs a valid key" in run("bench", url, url, *SMALL, key="one").stderr


def test_failures_are_counted_by_cause_and_add_no_tokens(url, backend):
    backend.submit_refusal, backend.submits_before_refusal = Refusal(429, "Too busy."), 1
    figures = measure(url, *SMALL)
    assert (figures["errors"], figures["output_tokens"]) == ({"HTTP 429: Too busy.": 3}, 6)
    assert run("bench", url, *SMALL).exit_code == 1


def test_a_slow_answer_fails_at_the_timeout(url, backend):
    backend.delay_s = 1
    assert "no whole answer within 0.05 s" in run("bench", url, *SMALL, "--timeout", 0.05).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench"], "cannot reach"),
        (["status"], "cannot reach"),
        (["bench", "--trace", "absent.jsonl"], "cannot read absent.jsonl"),
        (["bench", "--rate", "nan"], "above 0"),
        (["bench", "--api-key", "a", "--api-key", "b"], "once for each URL"),
        (["bench", "--api-key", "a\nb"], "control character"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run(*arguments, f"127.0.0.1:{deaf.getsockname()[1]}")
    assert result.exit_code != 0
    assert words in result.stderr


ROLE = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\r\n\r\n'
TEXT = b'data:{"choices": [{"delta": {"content": "a"}, "finish_reason": "length"}]}\r\n\r\n'
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}\n\n'


async def ask_odd_server(stream):
    async def answer(request):
        return web.Response(body=stream)

    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    async with OddServer(app) as server:
        async with connect(Remote.parse(str(server.make_url(""))), "any") as client:
            (answer,) = await client.play([loads.Session(["a"], 1)], 1)
        return answer


async def test_a_role_is_no_token_and_an_unreported_hit_rate_is_not_zero():
    answer = await ask_odd_server(b": hello\n\n" + ROLE + TEXT + USAGE + b"data: [DONE]\n\n")
    assert (answer.error, len(answer.chunks_s)) == (None, 1)
    assert summarize([answer])["hit_rate"] is None


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (ROLE, "ended before"),
        (TEXT, "no usage"),
        (b"data: [1]\n", "not in OpenAI's format"),
        (b"data: <html>\n", "not in OpenAI's format"),
        (b'data: {"error": {"message": "Lost\\u001b[2J"}}\n', "in the stream: Lost [2J"),
        (b"x" * 2 * MAX_EVENT_BYTES, "longer than"),
    ],
    ids=range(6),
)
async def test_a_broken_stream_is_a_failure(stream, words):
    assert words in (await ask_odd_server(stream)).error


def test_times_are_those_of_the_answers_that_succeeded():
    figures = summarize(
        [
            TimedReply(0, 3, [1, 3], prompt_tokens=10, output_tokens=5, cached_tokens=5),
            TimedReply(1, 4, [4], prompt_tokens=10, output_tokens=1),
            TimedReply(1, 6, [1.1], error="cut off"),
        ]
    )
    assert (figures["ttft_mean_s"], figures["tbt_mean_s"], figures["gap_p99_s"]) == (2, 0.5, 2)
    assert (figures["output_tokens_per_s"], figures["hit_rate"]) == (1, 0.25)


def test_status_shows_sources_workers_and_advice_as_plain_text(url, backend, monkeypatch):
    monkeypatch.setattr(status, "INTERVAL_S", 0.01)
    workers = [worker_stats("[red]w1", node="a\x1b[2Jb", num_running=3)]
    backend.fixed_stats = cluster_stats(Sources(device=690, evicted=310), workers)
    backend.fixed_stats["totals"]["refusals"] = {"429": 1200, "401": 3}
    output = run("status", url).stdout
    assert "Refusals: 3 with status 401, 1,200 with status 429." in output
    assert "Hit rate: 69.0%" in output
    assert "31% of prompt tokens had been evicted" in output
    assert "[red]w1 a [2Jb cpu 3 0 25% 60% -" in " ".join(output.split())
    assert json.loads(run("status", url, "--json").stdout) == backend.fixed_stats
