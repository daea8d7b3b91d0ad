"""The GPU back end: Triton kernels between PyTorch's matrix products."""

from collections.abc import Iterable

import torch
from torch import Tensor

from warmfleet.kernels.eager import EagerKernels
from warmfleet.kernels.gpu import attention, pointwise, recurrence, routing
from warmfleet.kernels.gpu import experts as grouped
from warmfleet.kernels.gpu.codes import GpuQuantized
from warmfleet.kernels.gpu.plan import GpuPlan, make_plan
from warmfleet.kernels.gpu.products import multiply
from warmfleet.kernels.gpu.tuning import Tuning, tuning_for
from warmfleet.kernels.interface import Activation, Batch, Heads, Matrix, MatrixRole
from warmfleet.kernels.quantized import Quantized


class TritonKernels(EagerKernels):
    """Runs on the current GPU, or with none on the CPU, which takes TRITON_INTERPRET=1."""

    norm = staticmethod(pointwise.norm)
    norm_add = staticmethod(pointwise.norm_add)
    gate = staticmethod(pointwise.gate)
    activate = staticmethod(pointwise.activate)
    recur = staticmethod(recurrence.recur)
    rotate_and_store = staticmethod(pointwise.rotate_and_store)
    attend = staticmethod(attention.attend)
    route = staticmethod(routing.route)
    experts_gate = staticmethod(grouped.experts_gate)
    experts_add = staticmethod(grouped.experts_add)

    def __init__(self, tuning: Tuning | None = None) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.tuning = tuning or _tuning_of(self.device)

    def quantized(
        self, weights: Iterable[Quantized], count: int, role: MatrixRole, biases: Tensor | None
    ) -> GpuQuantized:
        return GpuQuantized.stack(weights, count, biases)

    def quantized_product(
        self, x: Tensor, matrix: GpuQuantized, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return multiply(x, matrix, residual=residual, scale=scale)

    def project_gate(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        if isinstance(matrix, GpuQuantized):
            return multiply(x, matrix, gate=activation)
        return super().project_gate(x, matrix, activation)

    def plan(self, batch: Batch, heads: Heads, block_size: int) -> GpuPlan:
        return make_plan(batch, heads, block_size, self.tuning, self.device)


def _tuning_of(device: torch.device) -> Tuning:
    if device.type == "cpu":
        return tuning_for((9, 0), num_processors=1)
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise ValueError(
            f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}; 8.0 is needed"
        )
    return tuning_for((gpu.major, gpu.minor), gpu.multi_processor_count)
