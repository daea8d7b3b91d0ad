"""Gathers the tensors of each quantised matrix under the name that it would have in 16 bits."""

import re
from collections.abc import Mapping

from warmfleet.worker.model.files import StoredTensor

# What a tensor is to its matrix, by the end of its name. None is of no use to us.
ROLES: dict[str, str | None] = {
    **dict.fromkeys(["packed", "qweight", "blocks"], "codes"),
    **dict.fromkeys(["scale", "scales", "scale_inv", "qscale_weight"], "scales"),
    **dict.fromkeys(["zero_point", "qzeros"], "zeros"),
    "scale_2": "factor",
    "global_scale": "divisor",
    "g_idx": "order",
    **dict.fromkeys(["shape", "activation_scale", "qscale_act"]),
    **dict.fromkeys(["input_scale", "input_global_scale", "input_zero_point"]),
    **dict.fromkeys(["output_scale", "output_zero_point"]),
}
# Fused experts are tensors and not modules, so an underscore joins their ends to their names.
_PART = re.compile(rf"(?:(.+)\.|(.+_proj)_)(?:weight_)?({'|'.join(ROLES)})")
_FUSED_MODULE = re.compile(r"(?<=\.experts\.)(\w+_proj)\.weight$")


def gather_matrices(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A matrix is listed as its codes, with the other tensors as their parts."""
    gathered = dict(tensors)
    parts: dict[str, dict[str | None, StoredTensor]] = {}
    ends = [match for match in map(_PART.fullmatch, tensors) if match]
    for match in sorted(ends, key=lambda match: ROLES[match[3]] != "codes"):
        owner, role = match[2] or f"{match[1]}.weight", ROLES[match[3]]
        if role == "codes":
            gathered[owner] = gathered.pop(match[0])
        elif owner in gathered:  # Gemma's `router.scale` belongs to no matrix.
            parts.setdefault(owner, {})[role] = gathered.pop(match[0])
    for owner, found in parts.items():
        if "scales" in found:
            used = {role: part for role, part in found.items() if role}
            gathered[owner] = gathered[owner]._replace(parts=used)
    return {_FUSED_MODULE.sub(r"\1", name): stored for name, stored in gathered.items()}
