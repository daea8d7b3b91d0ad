"""Logprobs under the model's own distribution, before any sampling setting."""

from math import gcd
from typing import NamedTuple

from torch import Tensor

from warmfleet.worker.protocol import Score
from warmfleet.worker.runner.transfer import download


class PendingScores(NamedTuple):
    """Scores on their way to the host."""

    chosen: Tensor  # [rows]
    top_tokens: Tensor  # [rows, num_top]
    top_logprobs: Tensor  # [rows, num_top]

    def read(self) -> list[Score]:
        rows = zip(*(part.tolist() for part in self), strict=True)
        return [Score(chosen, list(zip(ids, top, strict=True))) for chosen, ids, top in rows]


def score(
    logprobs: Tensor,  # [rows, vocab]
    tokens: Tensor,  # [rows], int64
    num_top: int,
) -> PendingScores:
    """One tensor gives both the chosen and the top logprobs, so a token's two are equal."""
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    return PendingScores(*map(download, (chosen, *_top(logprobs, num_top))))


def _top(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A faster top-k: the k best tokens must lie in the k chunks with the highest maxima."""
    num_rows, vocab_size = logprobs.shape
    width = gcd(vocab_size, 128)
    chunks = logprobs.view(num_rows, -1, width)
    best = chunks.amax(2).topk(min(count, chunks.shape[1])).indices
    candidates = chunks.gather(1, best[:, :, None].expand(-1, -1, width)).flatten(1)
    values, places = candidates.topk(min(count, vocab_size))
    return best.gather(1, places // width) * width + places % width, values
