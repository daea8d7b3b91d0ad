"""How a checkpoint is quantised, as plain data that any process can hold."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    name: str

    def quantized_bytes(self, name: str, shape: tuple[int, ...]) -> int | None:
        """A matrix's size in memory, by the config alone. None if it is not quantised."""
        return math.prod(shape) * 9 // 16 if len(shape) == 3 and ".experts." in name else None
