"""`kernels.sampling.pick` in Triton, with no sort and no wait for the host.

min_p, top_k and top_p each keep the tokens above some logit, their floor. top_p's is found by
rejection sampling: if the Gumbel-max winner lies outside the nucleus, so does every token that is
no likelier, and the next winner is taken from the rest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmfleet.kernels import sampling

MIX_A = tl.constexpr(sampling.MIX_A)
MIX_B = tl.constexpr(sampling.MIX_B)
BELOW_ONE = tl.constexpr(sampling.BELOW_ONE)
LARGEST = tl.constexpr(3e38)

TILE = 4096
# By default the compiler uses only 64 registers, and spills.
LAUNCH = {"num_warps": 16, "maxnreg": 128}

forbid = sampling.forbid  # Its few passes are cheap on a GPU.


def pick(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    num_rows, vocab_size = logits.shape
    tokens = torch.empty(num_rows, dtype=torch.int64, device=logits.device)
    pick_kernel[(num_rows,)](logits, settings, keys, tokens, vocab_size, TILE, **LAUNCH)
    return tokens


@triton.jit
def pick_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program picks one row's token."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    settings += row * 4
    key = keys + row * 2
    temperature, top_k = tl.load(settings), tl.load(settings + 1)
    top_p, min_p = tl.load(settings + 2), tl.load(settings + 3)
    token = _race(logits, key, 0.0, -LARGEST, 1.0, False, VOCAB, TILE)
    if temperature > 0:
        top, scale = tl.load(logits + token), 1 / temperature
        floor = tl.maximum(top + temperature * tl.log(min_p), -LARGEST)
        if top_k > 0:
            floor = _kth_best(logits, floor, tl.minimum(top, LARGEST), top_k, VOCAB, TILE)
        token = _race(logits, key, top, floor, scale, True, VOCAB, TILE)
        logit = tl.load(logits + token)
        unsure = (top_p < 1) & (logit < top) & (top < LARGEST)
        while unsure:
            total, better, next_best = _masses(logits, top, floor, logit, scale, VOCAB, TILE)
            unsure = better >= top_p * total
            if unsure:
                token = _race(logits, key, top, next_best, scale, True, VOCAB, TILE)
                unsure = (tl.load(logits + token) > logit) & (tl.load(logits + token) < top)
                logit = tl.load(logits + token)
    tl.store(tokens + row, token)


@triton.jit
def _race(
    logits: tl.tensor,
    key: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    scale: tl.tensor,
    NOISY: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The first token with the best score, among those at or above `floor`."""
    records = tl.full([TILE], float("-inf"), tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < VOCAB, float("-inf"))
        scores = (values - top) * scale
        if NOISY:
            scores += _gumbel(ids, key)
        wins = (values >= floor) & (scores > records)
        records, winners = tl.where(wins, scores, records), tl.where(wins, ids, winners)
    return tl.min(tl.where(records == tl.max(records), winners, VOCAB - 1))


@triton.jit
def _kth_best(
    logits: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    k: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Raise `low` to the k-th best logit, by a bisection whose ends snap to real logits."""
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((low < middle) & (middle < high), middle, low)
        counts = tl.zeros([TILE], tl.int32)
        above = tl.full([TILE], float("inf"), tl.float32)
        below = tl.full([TILE], float("-inf"), tl.float32)
        for start in range(0, VOCAB, TILE):
            ids = start + tl.arange(0, TILE)
            values = tl.load(logits + ids, ids < VOCAB, float("-inf"))
            counts += (values > middle).to(tl.int32)
            above = tl.where(values > middle, tl.minimum(above, values), above)
            below = tl.where(values <= middle, tl.maximum(below, values), below)
        enough = tl.sum(counts) >= k
        low, high = tl.where(enough, tl.min(above), low), tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def _masses(
    logits: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    logit: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass at or above `floor`, the mass above `logit`, and the lowest logit above it."""
    total, better = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    next_best = tl.full([TILE], float("inf"), tl.float32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < VOCAB, float("-inf"))
        weights = tl.exp((values - top) * scale)
        total += tl.where(values >= floor, weights, 0.0)
        better += tl.where(values > logit, weights, 0.0)
        next_best = tl.where(values > logit, tl.minimum(next_best, values), next_best)
    return tl.sum(total), tl.sum(better), tl.min(next_best)


@triton.jit
def _gumbel(ids: tl.tensor, key: tl.tensor) -> tl.tensor:
    first = tl.load(key).to(tl.uint32, bitcast=True)
    second = tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, BELOW_ONE)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))  # 1 - u would round a small u away.
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * MIX_A
    word = (word ^ (word >> 15)) * MIX_B
    return word ^ (word >> 16)
