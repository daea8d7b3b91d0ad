"""The two kinds of feed-forward network that follow a layer's attention."""

from typing import NamedTuple

from warmfleet.kernels.interface import (
    SIGMOID,
    SILU,
    Activation,
    Matrix,
    Operations,
    Routes,
    Routing,
    Value,
)
from warmfleet.worker.model.loader import Loader

MAX_EXPERTS = 4096


class Mlp(NamedTuple):
    """A SwiGLU network, through which every token passes."""

    gate_up: Matrix
    down: Matrix
    activation: Activation = SILU
    volume: Matrix | None = None  # The sigmoid of its one output multiplies the network's.

    @classmethod
    def load(cls, load: Loader, hidden: int, width: int, bias: bool = False) -> "Mlp":
        own = load.rank.width(width)
        return cls(
            load.matrix({"gate_proj": own, "up_proj": own}, hidden, bias, "gated"),
            load.matrix({"down_proj": hidden}, own, bias),
        )

    def expand(self, ops: Operations, x: Value) -> Value:
        gated = ops.project_gate(x, self.gate_up, self.activation)
        if self.volume is None:
            return gated
        return ops.activate(ops.project(x, self.volume), gated, SIGMOID)

    def add(self, ops: Operations, residual: Value, x: Value, scale: float) -> Value:
        return ops.project_add(residual, self.expand(ops, x), self.down, scale)


class Mixture(NamedTuple):
    """A mixture of experts: many SwiGLU networks, of which each token passes through a few."""

    router: Matrix
    routing: Routing
    gate_up: Matrix
    down: Matrix
    shared: Mlp | None  # The shared experts, side by side, through which every token passes
    activation: Activation = SILU

    @classmethod
    def load(
        cls,
        load: Loader,
        hidden: int,
        width: int,
        routing: Routing,
        shared: Mlp | None = None,
        router_name: str = "gate",
    ) -> "Mixture":
        check_routing(routing)
        count, own = routing.num_experts, load.rank.width(width)
        gate_up = {"gate_proj": own, "up_proj": own}
        router = load.matrix({router_name: count}, hidden, role="router")
        with load.scope("experts"):
            return cls(
                router,
                routing,
                load.experts(count, "gate_up_proj", gate_up, hidden, "gated"),
                load.experts(count, "down_proj", {"down_proj": hidden}, own, "plain"),
                shared,
            )

    def add(self, ops: Operations, residual: Value, x: Value, scale: float) -> Value:
        residual = self.add_routed(ops, residual, x, self.route(ops, x), scale)
        return residual if self.shared is None else self.shared.add(ops, residual, x, scale)

    def route(self, ops: Operations, x: Value) -> Routes:
        return ops.route(x, self.router, self.routing)

    def add_routed(
        self, ops: Operations, residual: Value, x: Value, routes: Routes, scale: float = 1.0
    ) -> Value:
        gated = ops.experts_gate(x, routes, self.gate_up, self.activation)
        return ops.experts_add(residual, gated, routes, self.down, scale)


def check_routing(routing: Routing) -> None:
    count, num_groups, top_groups = routing.num_experts, routing.num_groups, routing.top_groups
    if not 0 < count <= MAX_EXPERTS:
        raise ValueError(f"a layer must have 1 to {MAX_EXPERTS} experts, not {count}")
    if not 0 < top_groups <= num_groups or count % num_groups or 1 < num_groups == count:
        raise ValueError(
            f"n_group {num_groups} and topk_group {top_groups} do not suit {count} experts"
        )
    if not 0 < routing.top_k <= (most := count // num_groups * top_groups):
        raise ValueError(f"num_experts_per_tok must be 1 to {most}, not {routing.top_k}")
