"""Logprobs under the model's own distribution, before any sampling setting."""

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
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    return PendingScores(download(chosen), download(top.indices), download(top.values))
