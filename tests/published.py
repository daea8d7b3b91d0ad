"""The shapes of published models, with the billions of weights that their publishers state."""

from copy import deepcopy

from warmfleet.worker.model.config_reader import parse_config


def shape(model_type, layers, hidden, inner, heads, kv_heads, vocab, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        **more,
    }


def wrapped(text):
    return {"model_type": "mistral3", "text_config": text, "tie_word_embeddings": False}


GRANITE = {"tie_word_embeddings": True, "attention_multiplier": 1 / 64}
GRANITE_MOE = GRANITE | {"num_local_experts": 32, "num_experts_per_tok": 8}
QWEN3_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
GLM = {"head_dim": 128, "attention_bias": True, "num_experts_per_tok": 8, "n_shared_experts": 1}
GLM_AIR = GLM | {"n_routed_experts": 128, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
GLM_FULL = GLM | {"n_routed_experts": 160, "moe_intermediate_size": 1536, "use_qk_norm": True}
MISTRAL = {"head_dim": 128, "sliding_window": None}

QWEN35 = {"head_dim": 256, "linear_num_value_heads": 48}
GEMMA3 = {"head_dim": 128, "sliding_window": 1024, "query_pre_attn_scalar": 168}
GEMMA4 = {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
GEMMA4_DENSE = GEMMA4 | {"num_global_key_value_heads": 4}
GEMMA4_EXPERTS = GEMMA4 | {"num_global_key_value_heads": 2, "enable_moe_block": True}
GEMMA4_EXPERTS |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4_SMALL = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}

# The figures for GLM-4.6 and the wrapped models also count a draft layer or a vision tower.
# That of Gemma-4-E2B is its text part's.
PUBLISHED = {
    "Granite-3.1-8B": (8.1, shape("granite", 40, 4096, 12800, 32, 8, 49155, **GRANITE)),
    "Granite-3.1-1B-A400M": (1.3, shape("granitemoe", 24, 1024, 512, 16, 8, 49155, **GRANITE_MOE)),
    "Mixtral-8x7B": (46.7, shape("mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8)),
    "Qwen3-30B-A3B": (
        30.5,
        shape("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, moe_intermediate_size=768, **QWEN3_MOE),
    ),
    "GLM-4.5-Air": (106, shape("glm4_moe", 46, 4096, 10944, 96, 8, 151552, **GLM_AIR)),
    "GLM-4.6": (
        355,
        shape("glm4_moe", 92, 5120, 12288, 96, 8, 151552, first_k_dense_replace=3, **GLM_FULL),
    ),
    "Mistral-Small-3.2": (24, wrapped(shape("mistral", 40, 5120, 32768, 32, 8, 131072, **MISTRAL))),
    "Ministral-3-8B": (8.4, wrapped(shape("ministral3", 34, 4096, 14336, 32, 8, 131072))),
    "Qwen3.5-27B": (27, shape("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, **QWEN35)),
    "Qwen3.5-35B-A3B": (35, shape("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320)),
    "Qwen3-Next-80B-A3B": (80, shape("qwen3_next", 48, 2048, 5120, 16, 2, 151936)),
    "Gemma-3-27B": (27, shape("gemma3_text", 62, 5376, 21504, 32, 16, 262208, **GEMMA3)),
    "Gemma-4-31B": (30.7, shape("gemma4_text", 60, 5376, 21504, 32, 16, 262144, **GEMMA4_DENSE)),
    "Gemma-4-26B-A4B": (
        25.2,
        shape("gemma4_text", 30, 2816, 2112, 16, 8, 262144, **GEMMA4_EXPERTS),
    ),
    "Gemma-4-E2B": (4.6, shape("gemma4_text", 35, 1536, 6144, 8, 1, 262144, **GEMMA4_SMALL)),
    "gpt-oss-20b": (21, shape("gpt_oss", 24, 2880, 2880, 64, 8, 201088, num_local_experts=32)),
}


def published_config(name):
    return parse_config(deepcopy(PUBLISHED[name][1]))
