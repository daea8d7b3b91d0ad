"""Made-up steps that reach every kernel, to compile them and to measure a step's peak memory."""

from collections.abc import Iterator, Sequence
from itertools import count, takewhile

from warmfleet.worker.protocol import Sampling
from warmfleet.worker.step import Draw, Runner, Save, Scoring, Span, StateShape, Step

KV_BLOCK, ROW_BLOCK, RECURRENT_BLOCK = BLOCKS = range(3)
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
    runner: Runner,
    block_size: int,
    num_tokens: int,
    num_running: int,
    context: int,
    num_choices: int = 1,  # Of one prompt
) -> None:
    """Run steps of up to `num_tokens` tokens and `num_running` sequences of `context` tokens.

    Every sequence reads and writes the same few `BLOCKS` over and over, which must start as 0.
    """
    sizes = num_tokens, min(num_running, num_tokens), context, num_choices
    for step in _steps(runner.state_shape, block_size, *sizes):
        runner.launch(step)
        runner.collect()
    for sequence_id in range(num_running):
        runner.release(sequence_id)


def _steps(
    shape: StateShape,
    block_size: int,
    num_tokens: int,
    num_running: int,
    context: int,
    num_choices: int,
) -> Iterator[Step]:
    tokens, block_ids = [0] * (context + 1), [KV_BLOCK] * -(-context // block_size)
    recurrent = [RECURRENT_BLOCK] * shape.recurrent_blocks
    state = recurrent + [ROW_BLOCK] * len(block_ids) * shape.row_blocks

    def spans(lengths: Sequence[int], stop: int) -> list[Span]:
        draws = [Draw(i, 0, context, EVERY_SETTING) for i in range(len(lengths))]
        return [
            Span(
                draw.sequence_id,
                tokens,
                max(stop - length, 0),
                stop,
                block_ids,
                [draw],
                False,
                state,
            )
            for draw, length in zip(draws, lengths, strict=True)
        ]

    scored = min(block_size, context)
    first = spans([scored], scored)[0]._replace(keep_hidden=True, saves=[Save(1, recurrent)])
    yield Step([], [first], [Scoring(tokens, 1, context + 1, block_ids, 1)])
    # Sampling takes the most memory when only some of its rows want logprobs.
    [forked], plain = spans([1], context), Draw(0, 0, context, Sampling(max_tokens=1))
    yield Step([], [forked._replace(draws=[*forked.draws] * (num_choices - 1) + [plain])], [])
    yield Step([], [forked._replace(draws=[])], [])  # The last layer then has no token to finish.
    prefill = min(num_tokens, context)
    yield Step([], spans([prefill], prefill), [])
    yield Step([], spans([1], context), [])
    # Products choose their tiles by the number of tokens, or of rows that are sampled.
    for size in takewhile(lambda size: size < prefill, (4**power for power in count(1))):
        yield Step([], spans([1] * size if size <= num_running else [size], context), [])
    yield Step([], spans([1] * num_running, context), [])
    yield Step([], spans([num_tokens // num_running] * num_running, context), [])
    yield Step([], spans([num_tokens - num_running + 1] + [1] * (num_running - 1), context), [])
