"""The specification of `pick`, which chooses one token from each row of logits, and of `forbid`.

`pick` uses the Gumbel-max trick: add independent Gumbel noise to each logit, and the best noisy
score is an exact sample from the softmax. Here the noise depends only on the row's key and the
token's id, so any worker, in any batch, samples the same token. Only the tokens that min_p, top_k
and top_p keep, in that order, take part. Tokens with equal logits are kept or dropped together.
"""

from collections.abc import Iterable
from hashlib import blake2b
from itertools import starmap
from struct import Struct
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MIX_A, MIX_B = 0x7FEB352D, 0x846CA68B  # The multipliers of Chris Wellons's lowbias32 hash.
BELOW_ONE = 1 - 2**-24
_DRAW = Struct("<3Q")


class SamplingKernels(Protocol):
    """This module, or a back end's own `sampling`."""

    def pick(self, logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor: ...

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None: ...


def noise_keys(draws: Iterable[tuple[int, int, int]]) -> NDArray[np.int32]:
    """Turn each (seed, choice, position) into a key of two words."""
    digests = [blake2b(data, digest_size=8).digest() for data in starmap(_DRAW.pack, draws)]
    return np.frombuffer(bytearray().join(digests), np.int32).reshape(-1, 2)


def forbid(
    logits: Tensor,  # [all rows, vocab], float32
    rows: Tensor,  # [rows], int64
    masks: Tensor,  # [rows, 4 * ceil(vocab / 32)], uint8: a bit for each token, lowest first
) -> None:
    """In these rows, set the logit of each token whose bit is clear to -inf."""
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    bits = ((masks[:, :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(bits == 0, -torch.inf))


def pick(
    logits: Tensor,  # [rows, vocab], float32; -inf rules a token out
    settings: Tensor,  # [rows, 4], float32: temperature, top_k, top_p, min_p
    keys: Tensor,  # [rows, 2], int32, from `noise_keys`
) -> Tensor:  # [rows], int64
    """A temperature of 0 is greedy, and a top_k of 0 keeps every token."""
    rows = zip(logits.double(), settings.tolist(), keys.tolist(), strict=True)
    return torch.stack([_pick_row(row, key, *setting) for row, setting, key in rows])


def _pick_row(
    logits: Tensor, key: list[int], temperature: float, top_k: float, top_p: float, min_p: float
) -> Tensor:
    if temperature == 0:
        return logits.argmax()
    scores, tokens = ((logits - logits.max()) / temperature).sort(descending=True, stable=True)
    num_better = torch.searchsorted(-scores, -scores)
    kept = (scores.exp() >= min_p) & (num_better < (top_k or len(scores)))
    mass = (scores.exp() * kept).cumsum(0)
    if top_p < 1:
        kept &= (num_better == 0) | (mass[num_better - 1] < top_p * mass[-1])
    noisy = scores + _gumbel(tokens, key)
    return tokens[noisy.masked_fill(~kept, -torch.inf).argmax()]


def _gumbel(tokens: Tensor, key: list[int]) -> Tensor:
    """Gumbel noise, arranged so that its large values, which decide samples, are the most exact."""
    bits = _mix(_mix(tokens ^ key[0]) + key[1])
    uniform = (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=BELOW_ONE)
    return -(-(-uniform.double()).log1p()).log()


def _mix(word: Tensor) -> Tensor:
    word = word & 0xFFFFFFFF
    word = ((word ^ (word >> 16)) * MIX_A) & 0xFFFFFFFF
    word = ((word ^ (word >> 15)) * MIX_B) & 0xFFFFFFFF
    return word ^ (word >> 16)
