"""`kernels.sampling` for a CPU, with no sort.

min_p, top_k and top_p each keep the tokens above some logit, their floor. top_p's floor would need
a sort, so it is found by rejection sampling: take the Gumbel-max winner, and if it lies outside the
nucleus, so does every token that is no likelier; raise the floor past it and take the next winner.
Each pass skips the chunks whose best logit rules them out.
"""

import math

import numpy as np
import torch
from numba import njit
from numpy import float32, int32, uint32
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.sampling import BELOW_ONE, MIX_A, MIX_B

Floats = NDArray[np.float32]

CHUNK = 256
MAX_NOISE = 22.2  # -log(2**-32)
LOWEST = float(np.finfo(np.float32).min)

_compile = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})


def pick(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    tokens = np.empty(len(logits), np.int64)
    _pick_rows(logits.numpy(), settings.numpy(), keys.numpy().view(uint32), tokens)
    return torch.from_numpy(tokens)


def forbid(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    allowed = np.unpackbits(masks.numpy(), axis=1, bitorder="little")
    assert len(allowed) == len(rows) and allowed.shape[1] >= logits.shape[1]
    _forbid_rows(logits.numpy(), rows.numpy(), allowed)


@_compile
def _forbid_rows(logits: Floats, rows: NDArray, allowed: NDArray) -> None:
    for index in range(len(rows)):
        row, flags = logits[rows[index]], allowed[index]
        for token in range(len(row)):
            row[token] = row[token] if flags[token] else float32(-np.inf)


@_compile
def _pick_rows(logits: Floats, settings: Floats, keys: NDArray, tokens: NDArray) -> None:
    peaks = np.empty((logits.shape[1] + CHUNK - 1) // CHUNK, float32)
    for row in range(len(logits)):
        tokens[row] = _find_peaks(logits[row], peaks)
        if settings[row, 0] > 0:
            tokens[row] = _draw(logits[row], peaks, tokens[row], settings[row], keys[row])


@_compile
def _find_peaks(logits: Floats, peaks: Floats) -> int:
    """Note each chunk's best logit, and return the first of the best tokens."""
    best, best_rank = 0, int32(-(2**31))
    for chunk in range(len(peaks)):
        part = logits[chunk * CHUNK : (chunk + 1) * CHUNK]
        peak = int32(-(2**31))
        for i in range(len(part)):
            peak = max(peak, _rank(part[i]))
        peaks[chunk] = _unrank(peak)
        if peak > best_rank:
            best, best_rank = chunk * CHUNK, peak
    while _rank(logits[best]) < best_rank:
        best += 1
    return best


@_compile
def _draw(logits: Floats, peaks: Floats, best: int, settings: Floats, key: NDArray) -> int:
    temperature, top_k, top_p, min_p = settings[0], settings[1], settings[2], settings[3]
    top, scale = logits[best], float32(1 / temperature)
    floor = float32(max(LOWEST, top + temperature * np.log(min_p)))
    if top_k > 0:
        floor = max(floor, _kth_best(logits, peaks, top, top_k))
    # All tokens below this, however many, weigh less than what top_p leaves out.
    hopeless = float32(top + temperature * np.log((1 - top_p) / len(logits)))
    token = _race(logits, peaks, best, max(floor, hopeless), scale, key)
    if top_p < 1 and logits[token] < top:
        nucleus = top_p * _mass(logits, peaks, top, floor, scale)
        while logits[token] < top:
            floor = _unrank(int32(_rank(logits[token] + float32(0)) + 1))
            if _mass(logits, peaks, top, floor, scale) < nucleus:
                break
            token = _race(logits, peaks, best, floor, scale, key)
    return token


@_compile
def _kth_best(logits: Floats, peaks: Floats, top: float32, k: float32) -> float32:
    """A floor that keeps the `k` best tokens, by bisection over all floats."""
    low, high = np.int64(_rank(float32(LOWEST))), np.int64(_rank(top))
    while low < high:
        middle = (low + high + 1) >> 1
        floor, count = _unrank(int32(middle)), int32(0)
        for chunk in range(len(peaks)):
            if peaks[chunk] >= floor and count <= k:
                part = logits[chunk * CHUNK : (chunk + 1) * CHUNK]
                for i in range(len(part)):
                    count = int32(count + (part[i] >= floor))
        if count == k:
            return floor
        low, high = (middle, high) if count > k else (low, middle - 1)
    return _unrank(int32(low))


@_compile
def _race(
    logits: Floats, peaks: Floats, best: int, floor: float32, scale: float32, key: NDArray
) -> int:
    """The Gumbel-max winner at or above `floor`. A bound on the noise skips most logarithms."""
    top, first, second = logits[best], key[0], key[1]
    winner, record = best, _gumbel(_uniform(best, first, second))
    for chunk in range(len(peaks)):
        if peaks[chunk] < floor or (peaks[chunk] - top) * scale + MAX_NOISE < record:
            continue
        start = chunk * CHUNK
        part = logits[start : start + CHUNK]
        contenders = int32(0)
        for i in range(len(part)):
            bound = (part[i] - top) * scale + _gumbel_bound(_uniform(start + i, first, second))
            contenders = int32(contenders + ((part[i] >= floor) & (bound > record)))
        for i in range(len(part)):
            if contenders == 0:
                break
            score, uniform = (part[i] - top) * scale, _uniform(start + i, first, second)
            if part[i] >= floor and score + _gumbel_bound(uniform) > record:
                contenders -= 1
                score += _gumbel(uniform)
                if score > record:
                    winner, record = start + i, score
    return winner


@_compile
def _mass(logits: Floats, peaks: Floats, top: float32, floor: float32, scale: float32) -> float:
    """The probability of the tokens at or above `floor`, with the best token's as the unit."""
    total = 0.0
    for chunk in range(len(peaks)):
        if peaks[chunk] >= floor:
            part = logits[chunk * CHUNK : (chunk + 1) * CHUNK]
            mass = float32(0)
            for i in range(len(part)):
                weight = _exp((part[i] - top) * scale)
                mass += weight if part[i] >= floor else float32(0)
            total += float(mass)
    return total


@_compile
def _exp(x: float32) -> float32:
    """exp(x) for x <= 0, in steps that vectorise."""
    x = x if x > float32(-80) else float32(-80)
    power = int32(x * float32(1 / math.log(2)) - float32(0.5))
    rest = x - float32(power) * float32(math.log(2))
    series = float32(1 / 120) + rest * float32(1 / 720)
    series = float32(1 / 6) + rest * (float32(1 / 24) + rest * series)
    series = float32(1) + rest * (float32(1) + rest * (float32(0.5) + rest * series))
    return series * int32((power + 127) << 23).view(float32)


@_compile
def _rank(value: float32) -> int32:
    """An integer that orders floats. Unlike a float's, its maximum vectorises."""
    bits = float32(value).view(int32)
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@_compile
def _unrank(rank: int32) -> float32:
    return int32(rank ^ ((rank >> 31) & 0x7FFFFFFF)).view(float32)


@_compile
def _uniform(token: int, first: uint32, second: uint32) -> float32:
    bits = _mix(uint32(_mix(uint32(uint32(token) ^ first)) + second))
    return (float32(int32(bits >> uint32(1))) + float32(0.5)) * float32(2.0**-31)


@_compile
def _mix(word: uint32) -> uint32:
    word = uint32((word ^ (word >> uint32(16))) * uint32(MIX_A))
    word = uint32((word ^ (word >> uint32(15))) * uint32(MIX_B))
    return uint32(word ^ (word >> uint32(16)))


@_compile
def _gumbel(uniform: float32) -> float32:
    return float32(-math.log(-math.log1p(-min(float(uniform), BELOW_ONE))))


@_compile
def _gumbel_bound(uniform: float32) -> float32:
    """At least -log(uniform), which exceeds `_gumbel`: a float's bits are nearly its logarithm."""
    bits = float32(uniform).view(int32)
    return float32(127.001 * math.log(2)) - float32(bits) * float32(math.log(2) / 2**23)
