"""The two kinds of feed-forward network that follow a layer's attention."""

from typing import NamedTuple

from warmfleet.kernels.interface import Matrix, Operations, Routing, Value
from warmfleet.worker.model.loader import Loader

MAX_EXPERTS = 4096


class Mlp(NamedTuple):
    """A SwiGLU network, through which every token passes."""

    gate_up: Matrix
    down: Matrix

    @classmethod
    def load(cls, load: Loader, hidden: int, width: int, bias: bool = False) -> "Mlp":
        return cls(
            load.matrix({"gate_proj": width, "up_proj": width}, hidden, bias, "gated"),
            load.matrix({"down_proj": hidden}, width, bias),
        )

    def add(self, ops: Operations, residual: Value, x: Value, scale: float) -> Value:
        return ops.project_add(residual, ops.project_gate(x, self.gate_up), self.down, scale)


class Mixture(NamedTuple):
    """A mixture of experts: many SwiGLU networks, of which each token passes through a few."""

    router: Matrix
    routing: Routing
    gate_up: Matrix
    down: Matrix
    shared: Mlp | None  # The shared experts, side by side, through which every token passes

    @classmethod
    def load(
        cls, load: Loader, hidden: int, width: int, routing: Routing, shared: Mlp | None = None
    ) -> "Mixture":
        _check(routing)
        count, gate_up = routing.num_experts, {"gate_proj": width, "up_proj": width}
        router = load.matrix({"gate": count}, hidden, role="router")
        with load.scope("experts"):
            return cls(
                router,
                routing,
                load.experts(count, "gate_up_proj", gate_up, hidden, "gated"),
                load.experts(count, "down_proj", {"down_proj": hidden}, width, "plain"),
                shared,
            )

    def add(self, ops: Operations, residual: Value, x: Value, scale: float) -> Value:
        routes = ops.route(x, self.router, self.routing)
        gated = ops.experts_gate(x, routes, self.gate_up)
        residual = ops.experts_add(residual, gated, routes, self.down, scale)
        return residual if self.shared is None else self.shared.add(ops, residual, x, scale)


def _check(routing: Routing) -> None:
    count, num_groups, top_groups = routing.num_experts, routing.num_groups, routing.top_groups
    if not 0 < count <= MAX_EXPERTS:
        raise ValueError(f"a layer must have 1 to {MAX_EXPERTS} experts, not {count}")
    if not 0 < top_groups <= num_groups or count % num_groups or 1 < num_groups == count:
        raise ValueError(
            f"n_group {num_groups} and topk_group {top_groups} do not suit {count} experts"
        )
    if not 0 < routing.top_k <= (most := count // num_groups * top_groups):
        raise ValueError(f"num_experts_per_tok must be 1 to {most}, not {routing.top_k}")
