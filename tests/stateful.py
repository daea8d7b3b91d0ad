"""The keys of a tiny model of each family that has recurrent or window layers."""

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
WINDOW = 9  # Even a short prompt is several windows long.


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


QWEN = layers(RECURRENT, FULL, RECURRENT) | {
    "head_dim": 24,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 19,
}
QWEN_MOE = QWEN | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 19,
    "shared_expert_intermediate_size": 21,
}
QWEN_NEXT = QWEN_MOE | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
WINDOWS = layers(SLIDING, SLIDING, FULL) | {"sliding_window": WINDOW}
GEMMA3 = WINDOWS | {
    "query_pre_attn_scalar": 30,
    "final_logit_softcapping": 3.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = WINDOWS | {"global_head_dim": 40, "hidden_size_per_layer_input": 0}
# As in the smallest sizes, and in the largest
GEMMA4_SHARED = GEMMA4 | layers(SLIDING, FULL, SLIDING, FULL) | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 7,
    "vocab_size_per_layer_input": 259,
    "final_logit_softcapping": 3.0,
}  # fmt: skip
GEMMA4_EXPERTS = GEMMA4 | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 19,
}
GPT_OSS = layers(SLIDING, FULL) | {
    "sliding_window": WINDOW,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
}
QWEN2 = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
WRAPPED = {"wrapper": {}}

STATEFUL = {
    "qwen3_5": ("qwen3_5_text", QWEN | WRAPPED),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_MOE | WRAPPED),
    "qwen3_next": ("qwen3_next", QWEN_NEXT | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4-shared": ("gemma4_text", GEMMA4_SHARED | WRAPPED),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | WRAPPED),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "mistral-window": ("mistral", {"sliding_window": WINDOW}),
    "qwen2-window": ("qwen2", QWEN2),
}
