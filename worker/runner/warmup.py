"""Made-up steps that reach every kernel, to compile them and to measure a step's peak memory."""

from collections.abc import Iterator, Sequence

from warmfleet.worker.protocol import Sampling
from warmfleet.worker.step import Draw, Runner, Scoring, Span, Step

EVERY_SETTING = Sampling(
    max_tokens=1,
    temperature=1.0,
    top_p=0.9,
    top_k=20,
    repetition_penalty=1.1,
    logit_bias=[(0, 1.0)],
    logprobs=1,
)


def warm_up(
    runner: Runner, block_size: int, num_tokens: int, num_running: int, context: int
) -> None:
    """Run steps of up to `num_tokens` tokens and `num_running` sequences of `context` tokens.

    Every sequence reads and writes block 0 over and over, so a pool of one block is enough.
    """
    for step in _steps(block_size, num_tokens, min(num_running, num_tokens), context):
        runner.launch(step)
        runner.collect()
    for sequence_id in range(num_running):
        runner.release(sequence_id)


def _steps(block_size: int, num_tokens: int, num_running: int, context: int) -> Iterator[Step]:
    tokens, block_ids = [0] * (context + 1), [0] * -(-context // block_size)

    def spans(lengths: Sequence[int], stop: int) -> list[Span]:
        draws = [Draw(i, 0, context, EVERY_SETTING) for i in range(len(lengths))]
        return [
            Span(draw.sequence_id, tokens, max(stop - length, 0), stop, block_ids, [draw])
            for draw, length in zip(draws, lengths, strict=True)
        ]

    # Prefills come first, so that no later span reads what the new pool happened to hold.
    scored = min(block_size, context)
    first = spans([scored], scored)[0]._replace(keep_hidden=True)
    yield Step([], [first], [Scoring(tokens, 1, context + 1, block_ids, 1)])
    prefill = min(num_tokens, context)
    yield Step([], spans([prefill], prefill), [])
    yield Step([], spans([1], context), [])
    yield Step([], spans([1] * num_running, context), [])
    yield Step([], spans([num_tokens // num_running] * num_running, context), [])
    yield Step([], spans([num_tokens - num_running + 1] + [1] * (num_running - 1), context), [])
