"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, on any back end's kernels.

Nothing here reads a tensor's values on the host, so a pass can be captured in a CUDA graph.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from warmfleet.kernels.interface import Heads, Kernels, Linear
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.rotary import rotary_table
from warmfleet.worker.model.weights import Weights


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    head_norms: tuple[Tensor, Tensor, float] | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Transformer:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self.heads = Heads(config.num_heads, config.num_kv_heads, config.head_dim)
        table_shape = (config.vocab_size, config.hidden_size)
        self._embedding = weights("model.embed_tokens.weight", table_shape)
        self.dtype, self.device = self._embedding.dtype, self._embedding.device
        self._rotary = rotary_table(config).to(self.device)
        self._layers = [
            _load_layer(config, weights, kernels, f"model.layers.{index}")
            for index in range(config.num_layers)
        ]
        self._final_norm = weights("model.norm.weight", (config.hidden_size,))
        head = self._embedding if config.tied_embeddings else weights("lm_head.weight", table_shape)
        self._head = kernels.linear(head, None)

    def new_kv(self, num_blocks: int, block_size: int) -> Tensor:
        """Allocate a pool, which holds anything until it is written."""
        config = self.config
        shape = (num_blocks, config.num_layers, 2, config.num_kv_heads, block_size, config.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def forward(
        self,
        tokens: Tensor,  # [tokens], int32 or int64
        kv: Tensor,
        plan: Any,
        rows: Tensor | None = None,  # [rows], integers: the only tokens whose output is wanted
    ) -> Tensor:  # [tokens or rows, hidden]: the final hidden states, normed
        kernels, eps = self.kernels, self.config.norm_eps
        residual = F.embedding(tokens, self._embedding)
        update = None
        for index, layer in enumerate(self._layers):
            x = kernels.add_norm(update, residual, layer.attention_norm, eps)
            queries = kernels.rotate_and_store(
                layer.qkv(x), self._rotary, layer.head_norms, kv, index, plan
            )
            x = kernels.attend(queries, kv, index, plan)
            if rows is not None and layer is self._layers[-1]:
                x, residual = x[rows], residual[rows]
            x = kernels.add_norm(layer.output(x), residual, layer.mlp_norm, eps)
            update = layer.down(kernels.gate(layer.gate_up(x)))
        return kernels.add_norm(update, residual, self._final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, vocab], float32
        return self._head(hidden).float()


def _load_layer(config: ModelConfig, weights: Weights, kernels: Kernels, prefix: str) -> Layer:
    def merged(outputs: dict[str, int], inputs: int, has_bias: bool) -> Linear:
        def stack(kind: str, *shape: int) -> Tensor:
            parts = [weights(f"{prefix}.{name}.{kind}", (n, *shape)) for name, n in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return kernels.linear(stack("weight", inputs), stack("bias") if has_bias else None)

    def norm(name: str, size: int) -> Tensor:
        return weights(f"{prefix}.{name}.weight", (size,))

    hidden, width, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_heads * head_dim, config.num_kv_heads * head_dim
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return Layer(
        attention_norm=norm("input_layernorm", hidden),
        qkv=merged(qkv, hidden, config.qkv_bias),
        head_norms=(
            (
                norm("self_attn.q_norm", head_dim),
                norm("self_attn.k_norm", head_dim),
                config.norm_eps,
            )
            if config.head_norms
            else None
        ),
        output=merged({"self_attn.o_proj": hidden}, queries, config.output_bias),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=merged({"mlp.gate_proj": width, "mlp.up_proj": width}, hidden, config.mlp_bias),
        down=merged({"mlp.down_proj": hidden}, width, config.mlp_bias),
    )
