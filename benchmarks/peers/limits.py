"""What these cores can do at best, in the units of the engines' figures."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from time import perf_counter

import torch

from benchmarks.peers.workloads import DECODE_BATCHES, PREFILL_LENGTHS, Figures
from benchmarks.servers import cores
from warmfleet.kernels.interface import MatrixRole, Projection
from warmfleet.kernels.quantized import Weight
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.families import find_family
from warmfleet.worker.model.loader import Loader

BUFFER_BYTES = 1 << 30  # Far larger than any processor's cache.
PREFILL_ROWS = (512, 2048)  # An engine is free to cut a prompt into chunks of either size.


def measure_limits(folder: Path) -> dict[str, Figures]:
    torch.set_num_threads(len(cores()))
    config = ModelConfig.load(folder)
    weights = [torch.empty(shape, dtype=torch.bfloat16).uniform_() for shape in _shapes(config)]
    weight_bytes = sum(weight.nbytes for weight in weights)
    bandwidth = _read_bandwidth()
    memory = {f"decode_{batch}": batch * bandwidth / weight_bytes for batch in DECODE_BATCHES}
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    packed = [torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype)) for weight in weights]
    products = {f"decode_{batch}": _product_rate(packed, batch, 9) for batch in DECODE_BATCHES}
    rates = {rows: _product_rate(packed[:-1], rows, 3) for rows in PREFILL_ROWS}
    for length in PREFILL_LENGTHS:
        products[f"prefill_{length}"] = max(rate for rows, rate in rates.items() if rows <= length)
    return {"memory": {**memory, "bytes_per_s": bandwidth}, "products": products}


def _shapes(config: ModelConfig) -> list[tuple[int, int]]:
    """Every matrix that one token meets, as (outputs, inputs), with the unembedding last.

    So a mixture's limits are those of a batch whose tokens all choose the same experts.
    """
    lister = _ShapeLister(config.options.get("num_experts_per_tok", 0))
    census = take_census(config, lambda name, shape: torch.empty(shape))
    family = find_family(config.model_type)(config, Loader(census, lister))
    return [*lister.shapes[1 if census.tied else 2 :], family.unembedding]


class _ShapeLister:
    def __init__(self, top_k: int) -> None:
        self.shapes: list[tuple[int, int]] = []
        self._top_k = top_k

    def matrix(self, projection: Projection, role: MatrixRole) -> tuple[int, int]:
        outputs, inputs = projection.weight.shape
        self.shapes.append((outputs, inputs))
        return outputs, inputs

    def experts(
        self, weights: Iterable[Weight], count: int, role: MatrixRole, biases: object = None
    ) -> None:
        for weight in islice(weights, self._top_k):
            self.matrix(Projection(weight, None), role)

    def joined(self, parts: Sequence[object]) -> None:
        """Its parts are listed already."""


def _read_bandwidth() -> float:
    buffer = torch.ones(BUFFER_BYTES // 4)
    matrix, vector = buffer.view(-1, 4096), torch.ones(4096)
    readers: list[Callable[[], object]] = [buffer.sum, buffer.amax, lambda: matrix @ vector]
    return BUFFER_BYTES / min(_best_time_s(reader, 5) for reader in readers)


def _product_rate(packed: list[torch.Tensor], rows: int, repeats: int) -> float:
    widths = {weight.shape[1] for weight in packed}
    inputs = {width: torch.randn(rows, width, dtype=packed[0].dtype) for width in widths}
    linear = torch.ops.mkldnn._linear_pointwise

    def multiply() -> None:
        for weight in packed:
            linear(inputs[weight.shape[1]], weight, None, "none", [], "")

    return rows / _best_time_s(multiply, repeats)


def _best_time_s(work: Callable[[], object], repeats: int) -> float:
    times_s = []
    for _ in range(repeats):
        start_s = perf_counter()
        work()
        times_s.append(perf_counter() - start_s)
    return min(times_s)
