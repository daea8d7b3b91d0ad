"""On a CPU, a token's logits have the same bits however its step is put together."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.kernels.test_cpu import AWKWARD, PLAIN, UNGROUPED
from warmfleet.kernels.cpu.backend import CpuKernels
from warmfleet.kernels.interface import Batch
from warmfleet.worker.model.census import Form, take_census
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights

LENGTH, SHARED = 830, 576  # Over three chunks of attention, of which two and a bit can be shared


def build(config, dtype, kernels, form):
    weights = random_weights(config, dtype, "cpu")

    def with_strays(name, shape):
        weight = weights(name, shape).clone()
        if len(shape) == 2:
            weight[::19, 5] *= 1e-6
        return weight

    return Transformer(config, take_census(config, with_strays, form), kernels)


def logits_of(model, block_size, cuts, num_sharers=0):
    """Compute one text in these chunks. Past SHARED, others that start alike join each step."""
    width = LENGTH // block_size + 1
    tables = np.arange((1 + num_sharers) * width, dtype=np.int32).reshape(-1, width)
    tables[:, : SHARED // block_size] = tables[0, : SHARED // block_size]
    texts = torch.from_numpy(np.random.default_rng(0).integers(100, size=(len(tables), LENGTH)))
    kv, found = model.new_kv(tables.size, block_size).fill_(torch.nan), []
    for start, stop in pairwise(sorted({0, SHARED, LENGTH, *cuts} if cuts else {0, LENGTH})):
        count = len(tables) if start >= SHARED else 1
        batch = Batch(np.int32([(start, stop)] * count), tables[:count][::-1].copy())
        plan = model.kernels.plan(batch, model.heads, block_size)
        hidden = model.forward(texts[:count, start:stop].flip(0).flatten(), kv, plan)
        found.append(model.logits(hidden)[start - stop :])
    return torch.cat(found)


def differing_rows(config, dtype, dot=False, block_size=16, form=Form(), **options):  # noqa: B008
    def run(num_threads, *how):
        model = build(config, dtype, CpuKernels(num_threads, dot, **options), form)
        return logits_of(model, block_size, *how)

    whole, rng = run(1, ()), np.random.default_rng(1)
    assert whole.isfinite().all()
    others = [
        run(2, range(LENGTH)),
        run(7, rng.integers(LENGTH, size=150).tolist(), 3),
        run(3, [*range(0, SHARED, 100), *range(SHARED, LENGTH, 2)], 15),
    ]
    return sum(int((other != whole).any(1).sum()) for other in others)


@pytest.mark.parametrize(
    ("dtype", "dot"),
    [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)],
    ids=str,
)
@pytest.mark.parametrize(("config", "block_size"), [(PLAIN, 16), (AWKWARD, 6), (UNGROUPED, 32)])
def test_chunks_company_and_threads_change_no_bit(config, block_size, dtype, dot):
    assert differing_rows(config, dtype, dot, block_size) == 0


@pytest.mark.parametrize("form", [Form("int8"), Form("int4"), Form(kv_cache_dtype="fp8")], ids=str)
def test_nor_do_they_with_integer_weights_or_an_fp8_pool(form):
    config = replace(PLAIN, hidden_size=128, intermediate_size=256)
    assert differing_rows(config, torch.bfloat16, True, form=form) == 0


def test_fp8_weights_keep_their_bits_only_when_asked_to():
    case = replace(PLAIN, hidden_size=128, intermediate_size=256), torch.bfloat16, True
    assert differing_rows(*case, form=Form("fp8"), deterministic=True) == 0
    assert differing_rows(*case, form=Form("fp8")) > 0
