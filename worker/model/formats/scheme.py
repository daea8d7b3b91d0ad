"""How a checkpoint is quantised, as plain data that any process can hold."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
WHOLE = 0  # As a side of a block: all of the matrix's outputs, or inputs
RESPELLINGS = (
    (r"\.experts\.0\.(gate|up)_proj", ".experts.gate_up_proj"),  # Fused experts
    (r"\.experts\.0\.down_proj", ".experts.down_proj"),
    (r"\.mlp\.experts\.0\.gate_proj", ".block_sparse_moe.experts.0.w1"),  # Mixtral
    (r"\.mlp\.experts\.0\.down_proj", ".block_sparse_moe.experts.0.w2"),
    (r"\.mlp\.experts\.0\.up_proj", ".block_sparse_moe.experts.0.w3"),
    (r"\.mlp\.experts\.gate_up_proj", ".block_sparse_moe.input_linear"),  # Granite
    (r"\.mlp\.experts\.down_proj", ".block_sparse_moe.output_linear"),
    (r"^(model\.|lm_head)", r"language_model.\1"),  # Wrapped, before and since transformers 5
    (r"^model\.", "model.language_model."),
)


class Encoding(NamedTuple):
    """How one matrix is stored. The names of the codes are those of `kernels.quantized`."""

    code: Literal["uint4", "uint8", "e2m1", "e4m3"]
    block: tuple[int, int]  # The outputs and the inputs that share a scale
    scale_bytes: int  # In memory, if the scales have their usual type
    has_zeros: bool = False
    has_global_scale: bool = False
    packing: Literal["rows", "mxfp4", "awq", "gptq", "gptq_v2"] = "rows"

    @property
    def bits(self) -> int:
        return 4 if self.code in ("uint4", "e2m1") else 8

    def sides(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The block, in a matrix of this shape."""
        return min(self.block[0] or outputs, outputs), min(self.block[1] or inputs, inputs)

    def num_bytes(self, shape: Shape) -> int:
        """As `Quantized`, where every row has scales of its own."""
        *experts, outputs, inputs = shape
        groups = math.ceil(inputs / self.sides(outputs, inputs)[1])
        row = math.ceil(inputs * self.bits / 8) + groups * (self.scale_bytes + self.has_zeros)
        return math.prod(experts) * outputs * (row + 4 * self.has_global_scale)


class Rule(NamedTuple):
    """Some modules, and their encoding. None leaves them unquantised."""

    names: frozenset[str]  # Each is a run of whole words, such as `mlp.gate`.
    patterns: tuple[re.Pattern[str], ...]
    encoding: Encoding | None

    def covers(self, module: str) -> bool:
        words = module.split(".")
        runs = (words[start:stop] for stop in range(len(words) + 1) for start in range(stop))
        is_named = bool(self.names) and not self.names.isdisjoint(map(".".join, runs))
        return is_named or any(pattern.match(module) for pattern in self.patterns)


@dataclass(frozen=True)
class Scheme:
    name: str  # Its `quant_method`
    rules: tuple[Rule, ...] = field(repr=False)  # The first that covers a module decides.

    def quantized_bytes(self, name: str, shape: Shape) -> int | None:
        """The memory that [..., outputs, inputs] takes, by the config. None if not quantised."""
        is_matrix = len(shape) > 1 and not name.endswith(("bias", "conv1d.weight"))
        encoding = self.encoding_of(name) if is_matrix else None
        return encoding.num_bytes(shape) if encoding else None

    def encoding_of(self, name: str) -> Encoding | None:
        """Takes a tensor's name. A layer's first expert stands for all of them."""
        module = re.sub(r"\.experts\.\d+\.", ".experts.0.", name).removesuffix(".weight")
        if module not in self._found:
            spellings = _spellings(module)
            covering = (rule for rule in self.rules if any(map(rule.covers, spellings)))
            self._found[module] = next((rule.encoding for rule in covering), None)
        return self._found[module]

    @cached_property
    def encodings(self) -> tuple[Encoding, ...]:
        return tuple(dict.fromkeys(rule.encoding for rule in self.rules if rule.encoding))

    @cached_property
    def _found(self) -> dict[str, Encoding | None]:
        return {}


def _spellings(module: str) -> set[str]:
    """A config has its publisher's names, which may differ from ours in any of these ways."""
    names = {module}
    for pattern, theirs in RESPELLINGS:
        names |= {re.sub(pattern, theirs, name) for name in names}
    return names
