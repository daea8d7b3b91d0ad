"""Move small tensors to and from the device without waiting for it. On a CPU nothing is copied."""

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # torch holds a pinned buffer back from reuse until the copies that read it have run.
    return tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The host may read the result only once the current stream has come this far."""
    return tensor.to("cpu", non_blocking=True)
