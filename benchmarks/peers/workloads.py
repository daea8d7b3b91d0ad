"""The measurements. Every engine gets the same prompts, through the same client."""

from bisect import bisect_right
from collections.abc import Sequence
from random import Random
from statistics import median

from warmfleet.cluster.commands.bench import loads
from warmfleet.cluster.commands.bench.client import Client, TimedReply
from warmfleet.cluster.commands.bench.report import summarize

DECODE_BATCHES = (1, 4, 16)
DECODE_PROMPT_TOKENS = 512
DECODE_OUTPUT_TOKENS = 64
PREFILL_LENGTHS = (512, 4096)
CHATS = {
    "count": 16,
    "turns": 3,
    "prefix_tokens": 2000,
    "prompt_tokens": 50,
    "output_tokens": DECODE_OUTPUT_TOKENS,
}

Figures = dict[str, float]


async def play(client: Client, sessions: Sequence[loads.Session]) -> list[TimedReply]:
    """Send all sessions at once. An engine that fails or skimps on one gets no figure."""
    answers = await client.play(sessions, len(sessions))
    for answer in answers:
        if answer.error:
            raise RuntimeError(f"a request failed: {answer.error}")
        if answer.output_tokens != (wanted := sessions[0].output_tokens):
            raise RuntimeError(f"an answer had {answer.output_tokens} tokens, not {wanted}")
    return answers


async def warm_up(client: Client) -> Figures:
    """Take each code path once, untimed."""
    rng = Random("warm up")
    await play(client, list(loads.completions(rng, 1, 512, 4)))
    await play(client, list(loads.chats(rng, 16, 4, 4, 0, 1)))
    return {}


async def prefill(client: Client, length: int, repeats: int) -> Figures:
    """Tokens computed over the wait for the first token, for one new prompt at a time."""
    rates = []
    for session in loads.completions(Random(f"prefill {length}"), repeats, length, 1):
        (answer,) = await play(client, [session])
        computed = answer.prompt_tokens - (answer.cached_tokens or 0)
        rates.append(computed / (answer.chunks_s[0] - answer.sent_s))
    return {f"prefill_{length}": median(rates)}


async def decode(client: Client, batch: int, repeats: int) -> Figures:
    """Repeats send the same prompts, so that little of the run goes to prefill."""
    rng = Random(f"decode {batch}")
    sessions = list(loads.completions(rng, batch, DECODE_PROMPT_TOKENS, DECODE_OUTPUT_TOKENS))
    # An engine may finish its first requests before it has read the last one's prompt.
    await play(client, [session._replace(output_tokens=1) for session in sessions])
    rates = [decode_rate(await play(client, sessions)) for _ in range(repeats)]
    return {f"decode_{batch}": median(rates)}


def decode_rate(answers: Sequence[TimedReply]) -> float:
    """Tokens a second between the last first token and the first last token: no prefill runs."""
    start_s = max(answer.chunks_s[0] for answer in answers)
    stop_s = min(answer.chunks_s[-1] for answer in answers)
    if stop_s <= start_s:
        raise RuntimeError("the requests never decoded together")
    tokens = sum(_tokens_by(answer, stop_s) - _tokens_by(answer, start_s) for answer in answers)
    return tokens / (stop_s - start_s)


def _tokens_by(answer: TimedReply, time_s: float) -> float:
    """How many tokens had followed the first. They are counted by usage, and placed by chunks."""
    chunks_s = answer.chunks_s
    index = min(bisect_right(chunks_s, time_s), len(chunks_s) - 1) - 1
    gap_s = chunks_s[index + 1] - chunks_s[index]
    share = (time_s - chunks_s[index]) / gap_s if gap_s else 1
    return (index + share) / (len(chunks_s) - 1) * (answer.output_tokens - 1)


async def chat(client: Client) -> Figures:
    """All chats start at once, on a system prompt that the engine has not seen."""
    figures = summarize(await play(client, list(loads.chats(Random("chat"), **CHATS))))
    keys = ["output_tokens_per_s", "ttft_p50_s", "ttft_p99_s", "hit_rate"]
    return {f"chat_{key}": figures[key] for key in keys if figures[key] is not None}
