"""The part of a layer in which tokens see each other: attention, or a gated DeltaNet."""

from typing import NamedTuple

from warmfleet.kernels.interface import SIGMOID, Attention, Matrix, Operations, Recurrence, Value


class SelfAttention(NamedTuple):
    qkv: Matrix
    spec: Attention
    gate: Matrix | None = None  # Of the heads' outputs

    def mix(self, ops: Operations, x: Value) -> Value:
        attended = ops.attention(ops.project(x, self.qkv), self.spec)
        if self.gate is None:
            return attended
        return ops.activate(ops.project(x, self.gate), attended, SIGMOID)


class DeltaNet(NamedTuple):
    inputs: Matrix
    spec: Recurrence

    def mix(self, ops: Operations, x: Value) -> Value:
        return ops.recur(ops.project(x, self.inputs), self.spec)


Mixer = SelfAttention | DeltaNet
