"""What becomes of each of vLLM's settings, so that its command lines and config files carry over.

Each is mapped to ours, ignored because it changes no answer, or refused with what to do.
"""

import re
from collections.abc import Mapping
from typing import Any

VLLM_NAMES = {"max_num_seqs": "max_running", "max_num_batched_tokens": "max_batch_tokens"}
RENAMED = VLLM_NAMES | {
    "api_server_count": "routers",
    "data_parallel_size": "workers",
    "device_memory_utilization": "gpu_memory_utilization",
    "shutdown_timeout": "drain_timeout_s",
    "tool_call_parser": "tool_format",
}
SHORT_FLAGS = {
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}
# vLLM's values of settings that we share. None leaves the choice to warmfleet.
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "quantization": {"none": None, "None": None},
    "max_model_len": {"auto": None, "-1": None},
    "tool_format": {
        **dict.fromkeys(("qwen3_coder", "qwen3_xml"), "qwen-xml"),
        **dict.fromkeys(("qwen3_json", "granite4"), "hermes"),
        **dict.fromkeys(("glm45", "glm47"), "glm"),
        **dict.fromkeys(("llama3_json", "llama4_json"), "llama3"),
        "openai": "harmony",
        "hf": None,
    },
}
# vLLM's --quantization may also name a checkpoint's own format. These are the values of
# `quant_method` that each name stands for.
SAVED_FORMATS: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in ("fp8", "compressed-tensors", "mxfp4", "auto-round")},
    **dict.fromkeys(("awq", "awq_marlin"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin"), ("gptq",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4"), ("modelopt",)),
    "moe_wna16": ("awq", "gptq"),
}
COUNTS = ("max_model_len", "max_batch_tokens", "cache_tokens", "host_cache_tokens")

# These ask for what is always so, tune vLLM's own insides, or concern its logs or images.
IGNORED_SWITCHES = {
    *("async_scheduling", "disable_cascade_attn", "disable_custom_all_reduce"),
    *("disable_fastapi_docs", "disable_frontend_multiprocessing", "disable_log_requests"),
    *("disable_hybrid_kv_cache_manager", "disable_log_stats", "disable_uvicorn_access_log"),
    *("enable_auto_tool_choice", "enable_chunked_prefill", "enable_expert_parallel"),
    *("enable_flashinfer_autotune", "enable_log_outputs", "enable_log_requests"),
    *("enable_prefix_caching", "enable_prompt_tokens_details", "enable_reasoning"),
    *("enable_request_id_headers", "enable_server_load_tracking"),
    *("enable_tokenizer_info_endpoint", "language_model_only", "log_error_stack"),
    *("skip_mm_profiling", "trust_remote_code", "use_tqdm_on_load"),
}
IGNORED = IGNORED_SWITCHES | {
    *("all2all_backend", "allowed_local_media_path", "attention_backend", "attention_config"),
    *("chat_template_content_format", "compilation_config", "config_format"),
    *("cudagraph_capture_sizes", "distributed_executor_backend", "guided_decoding_backend"),
    *("limit_mm_per_prompt", "long_prefill_token_threshold", "mamba_cache_mode"),
    *("max_cudagraph_capture_size", "max_log_len", "max_parallel_loading_workers"),
    *("max_seq_len_to_capture", "media_io_kwargs", "mm_encoder_tp_mode", "mm_processor_cache_gb"),
    *("mm_processor_cache_type", "mm_processor_kwargs", "model_loader_extra_config"),
    *("moe_backend", "num_scheduler_steps", "optimization_level", "performance_mode"),
    *("prefix_caching_hash_algo", "reasoning_parser", "safetensors_load_strategy"),
    *("scheduling_policy", "seed", "speculative_config", "sse_keep_alive_interval"),
    *("stream_interval", "structured_outputs_config", "swap_space", "tokenizer_mode"),
    *("mamba_block_size", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "uvicorn_log_level"),
}

_ONE_SPLIT = "a model is split only by --tensor-parallel-size. Use that, or leave it out"
_PROXY = "put a reverse proxy in front of warmfleet for that"
_DEFAULTS = "sampling defaults come from generation_config.json. Edit that, or send them"
# What to do, and then the values that ask for nothing.
REFUSED: dict[str, tuple[str, ...]] = {
    "pipeline_parallel_size": (_ONE_SPLIT, "1"),
    "decode_context_parallel_size": (_ONE_SPLIT, "1"),
    "nnodes": ("to use several machines, follow docs/deployment.md", "1"),
    "calculate_kv_scales": ("an FP8 cache takes the checkpoint's scales. Leave it out", "false"),
    "kv_cache_memory_bytes": ("give the cache's size in tokens, with --cache-tokens",),
    "num_gpu_blocks_override": ("give the cache's size in tokens, with --cache-tokens",),
    "kv_offloading_size": ("give the host tier's size in tokens, with --host-cache-tokens",),
    "kv_transfer_config": ("workers pull KV from each other with no set-up. Leave it out",),
    "cpu_offload_gb": ("weights must fit the GPUs. Try --quantization, or --device cpu", "0"),
    "load_format": ("weights are read from safetensors", "auto", "hf", "mistral", "safetensors"),
    "download_dir": ("set HF_HUB_CACHE in the environment",),
    "hf_token": ("set HF_TOKEN in the environment",),
    "tokenizer": ("put the tokenizer's files in the model's folder, and serve that",),
    "hf_overrides": ("edit config.json in a copy of the model's folder, and serve that",),
    "rope_scaling": ("edit config.json in a copy of the model's folder, and serve that",),
    "generation_config": (_DEFAULTS, "auto"),
    "override_generation_config": (_DEFAULTS,),
    "max_logprobs": ("a request may ask for up to 20. Leave it out", *map(str, range(21))),
    "enable_lora": ("merge the adapter into the model, and serve that", "false"),
    "lora_modules": ("merge the adapter into the model, and serve that",),
    "runner": ("only text generation is served", "auto", "generate"),
    "task": ("only text generation is served", "auto", "generate"),
    "tool_parser_plugin": ("the format is found from the chat template. Leave it out",),
    **dict.fromkeys(("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "root_path"), (_PROXY,)),
    **dict.fromkeys(("allowed_origins", "middleware", "uds"), (_PROXY,)),
}
SWITCHES = IGNORED_SWITCHES | {"enable_lora", "calculate_kv_scales"}


def is_ignored(name: str, value: Any) -> bool:
    """Whether a setting can be dropped. One that must not be raises ValueError."""
    text, flag = str(value).strip().lower(), f"--{name.replace('_', '-')}"
    if name == "enable_prefix_caching" and text == "false":
        raise ValueError("The cache is always on. A request opts out with `cache_prompt: false`.")
    if name in REFUSED and value is not None and text not in REFUSED[name][1:]:
        raise ValueError(f"vLLM's {flag} is not supported: {REFUSED[name][0]}.")
    return name in IGNORED or name in REFUSED


def our_values(name: str, value: Any) -> Mapping[str, Any]:
    """The settings that one of ours stands for, when its value is written as vLLM takes it."""
    if name == "served_model_name" and isinstance(value, list | tuple) and value:
        return {name: value[0], "model_aliases": list(value[1:]) or None}
    text = str(value).strip()
    if name in COUNTS and (count := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM])", text)):
        unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[count[2]]
        return {name: round(float(count[1]) * unit)}
    return {name: VALUES.get(name, {}).get(text, value)}
