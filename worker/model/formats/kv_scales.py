"""The scales that a checkpoint gives for keeping its keys and values in FP8."""

import math
import re
from collections.abc import Mapping

from warmfleet.worker.model.files import StoredTensor

# By the first that a layer has: compressed-tensors, ModelOpt, vLLM, Mistral, then older ones.
SPELLINGS = (
    "{}_scale",
    "{0}_proj.{0}_scale",
    "attn.{}_scale",
    "{}_fake_quantizer.qscale_act",
    "kv_scale",
    "kv_fake_quantizer.qscale_act",
    "{}_proj.output_scale",
)
# Those, and what else a checkpoint has for quantising attention
OF_ATTENTION = re.compile(
    r"\.self_attn\.(\w+\.)?((q|k|v|kv|prob)_(global_)?(scale|zero_point)|[kv]_bias)$"
    r"|\.self_attn\.(\w+_fake_quantizer\.qscale_act|[kv]_proj\.output_scale)$"
)


def read_kv_scale(tensors: Mapping[str, StoredTensor], prefix: str, letter: str) -> float:
    """Of the keys (`k`) or values (`v`). Where each head has one, the largest clips none."""
    names = (prefix + spelling.format(letter) for spelling in SPELLINGS)
    if (stored := next(filter(None, map(tensors.get, names)), None)) is None:
        return 1.0
    scale = stored.read().float().max().item()
    if not math.isfinite(scale):
        raise stored.damaged()
    return scale if scale > 0 else 1.0  # A layer that was never calibrated has 0 or -1.
