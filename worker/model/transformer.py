"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, on any back end's kernels.

Nothing here reads a tensor's values on the host, so a pass can be captured in a CUDA graph.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.interface import (
    FusedKernels,
    Heads,
    Kernels,
    Layer,
    Model,
    Parameters,
    Projection,
)
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.rotary import rotary_table
from warmfleet.worker.model.weights import Weights


class Transformer:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels | FusedKernels
    ) -> None:
        parameters = _load_parameters(config, weights)
        self.config, self.kernels, self.heads = config, kernels, parameters.heads
        self.dtype, self.device = parameters.embedding.dtype, parameters.embedding.device
        self._model: Model = (
            kernels.fuse(parameters)
            if isinstance(kernels, FusedKernels)
            else _Unfused(parameters, kernels)
        )

    def new_kv(self, num_blocks: int, block_size: int) -> Tensor:
        """Allocate a pool, which holds anything until it is written."""
        config = self.config
        shape = (num_blocks, config.num_layers, 2, config.num_kv_heads, block_size, config.head_dim)
        return self._model.new_kv(shape)

    def forward(
        self,
        tokens: Tensor,  # [tokens], int32 or int64
        kv: Tensor,
        plan: Any,
        rows: Tensor | None = None,  # [rows], integers: the only tokens whose output is wanted
    ) -> Tensor:  # [tokens or rows, hidden]: the final hidden states, normed
        return self._model.forward(tokens, kv, plan, rows)

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, vocab], float32
        return self._model.logits(hidden)


class _Unfused:
    """The model's equations, one kernel at a time."""

    def __init__(self, parameters: Parameters, kernels: Kernels) -> None:
        self._kernels, self._eps, self._rotary = kernels, parameters.eps, parameters.rotary
        self._embedding, self._final_norm = parameters.embedding, parameters.final_norm
        self._head = kernels.linear(parameters.head, None)
        self._layers = [
            Layer(
                attention_norm=layer.attention_norm,
                qkv=kernels.linear(*layer.qkv),
                head_norms=layer.head_norms,
                output=kernels.linear(*layer.output),
                mlp_norm=layer.mlp_norm,
                gate_up=kernels.linear(*layer.gate_up),
                down=kernels.linear(*layer.down),
            )
            for layer in parameters.layers
        ]

    def new_kv(self, shape: tuple[int, ...]) -> Tensor:
        return self._embedding.new_empty(shape)

    def forward(self, tokens: Tensor, kv: Tensor, plan: Any, rows: Tensor | None) -> Tensor:
        kernels, eps = self._kernels, self._eps
        residual = F.embedding(tokens, self._embedding)
        update = None
        for index, layer in enumerate(self._layers):
            x = kernels.add_norm(update, residual, layer.attention_norm, eps)
            norms = layer.head_norms
            head_norms = None if norms is None else (norms[0], norms[1], eps)
            q = kernels.rotate_and_store(layer.qkv(x), self._rotary, head_norms, kv, index, plan)
            x = kernels.attend(q, kv, index, plan)
            if rows is not None and layer is self._layers[-1]:
                x, residual = x[rows], residual[rows]
            x = kernels.add_norm(layer.output(x), residual, layer.mlp_norm, eps)
            update = layer.down(kernels.gate(layer.gate_up(x)))
        return kernels.add_norm(update, residual, self._final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()


def _load_parameters(config: ModelConfig, weights: Weights) -> Parameters:
    table_shape = (config.vocab_size, config.hidden_size)
    embedding = weights("model.embed_tokens.weight", table_shape)
    return Parameters(
        heads=Heads(config.num_heads, config.num_kv_heads, config.head_dim),
        eps=config.norm_eps,
        rotary=rotary_table(config).to(embedding.device),
        embedding=embedding,
        layers=(_load_layer(config, weights, index) for index in range(config.num_layers)),
        final_norm=weights("model.norm.weight", (config.hidden_size,)),
        head=embedding if config.tied_embeddings else weights("lm_head.weight", table_shape),
    )


def _load_layer(config: ModelConfig, weights: Weights, index: int) -> Layer[Projection]:
    def read(name: str, *shape: int) -> Tensor:
        return weights(f"model.layers.{index}.{name}", shape)

    def merged(outputs: dict[str, int], inputs: int, has_bias: bool) -> Projection:
        def stack(kind: str, *shape: int) -> Tensor:
            parts = [read(f"{name}.{kind}", size, *shape) for name, size in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return Projection(stack("weight", inputs), stack("bias") if has_bias else None)

    hidden, width, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_heads * head_dim, config.num_kv_heads * head_dim
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    head_norms = None
    if config.head_norms:
        head_norms = torch.stack([read(f"self_attn.{x}_norm.weight", head_dim) for x in "qk"])
    return Layer(
        attention_norm=read("input_layernorm.weight", hidden),
        qkv=merged(qkv, hidden, config.qkv_bias),
        head_norms=head_norms,
        output=merged({"self_attn.o_proj": hidden}, queries, config.output_bias),
        mlp_norm=read("post_attention_layernorm.weight", hidden),
        gate_up=merged({"mlp.gate_proj": width, "mlp.up_proj": width}, hidden, config.mlp_bias),
        down=merged({"mlp.down_proj": hidden}, width, config.mlp_bias),
    )
