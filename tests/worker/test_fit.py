"""A model that does not fit is refused, with flags that would make it fit and no others."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.config_reader import parse_config
from warmfleet.worker.runner.fit import Room, check_fit
from warmfleet.worker.runner.memory import GIB

# Qwen3-32B's shape: 61 GiB in 16 bits
LARGE = ModelConfig(64, 5120, 25600, 64, 8, 128, 151936, 4096)
ON_GPU = EngineConfig(Path(), device="cuda")
TYPES = {"tensor_parallel_size": int, "gpu_memory_utilization": float, "workers": int}


def gpus(count, gib):
    return Room(gib * GIB, gib * GIB, count)


def refusal(config, room, shape=LARGE):
    with pytest.raises(ValueError) as caught:
        check_fit(config, shape, room)
    return str(caught.value)


def remedies(message):
    return re.findall(r"with (--[^(]+) \(", message)


@pytest.mark.parametrize(
    ("settings", "room", "expected"),
    [
        ({}, gpus(1, 48), ["--quantization fp8"]),
        ({}, gpus(1, 32), ["--quantization int4"]),
        ({}, gpus(8, 48), ["--tensor-parallel-size 2", "--quantization fp8"]),
        ({}, gpus(3, 16), ["--quantization int4 --tensor-parallel-size 2"]),
        ({"quantization": "int8"}, gpus(1, 32), ["--quantization int4"]),
        (
            {"tensor_parallel_size": 2},
            gpus(4, 32),
            ["--tensor-parallel-size 4", "--quantization fp8"],
        ),
        ({"dtype": "float32"}, gpus(1, 96), ["--quantization fp8", "--dtype bfloat16"]),
        (
            {"gpu_memory_utilization": 0.5},
            gpus(1, 96),
            ["--gpu-memory-utilization 0.9", "--quantization fp8"],
        ),
        ({"device": "cpu"}, Room(80 * GIB, 0, 8, 2), ["--workers 1", "--quantization fp8"]),
        (
            {"device": "cpu", "tensor_parallel_size": 4},
            Room(24 * GIB),
            ["--quantization int4 --tensor-parallel-size 1"],
        ),
    ],
)
def test_the_mildest_flags_that_apply_are_advised_and_do_make_it_fit(settings, room, expected):
    config = replace(ON_GPU, **settings)
    assert remedies(refusal(config, room)) == expected
    for remedy in expected:
        pairs = [(flag.replace("-", "_"), it) for flag, it in re.findall(r"--(\S+) (\S+)", remedy)]
        changes = {name: TYPES.get(name, str)(value) for name, value in pairs}
        num_workers = changes.pop("workers", room.num_workers)
        check_fit(replace(config, **changes), LARGE, room._replace(num_workers=num_workers))


def test_the_refusal_gives_the_sizes():
    assert refusal(ON_GPU, gpus(2, 48)).startswith(
        "the model, in bfloat16, needs 61.02 GiB of GPU memory, and this worker has 43.20 GiB free "
        "for it: it would fit with --tensor-parallel-size 2 (31.96 GiB on each GPU), or with "
    )
    split = refusal(replace(ON_GPU, tensor_parallel_size=2), gpus(2, 8))
    assert split.startswith("each of 2 parts of the model, in bfloat16, needs 31.96 GiB")
    assert ": choose a smaller model. To serve on the CPU instead, give --device cpu" in split


def test_a_quantised_checkpoint_is_weighed_as_it_is_and_not_quantised_again():
    keys = {"model_type": "llama", "num_hidden_layers": 64}  # 24.6 GiB in 16 bits
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    shape = parse_config(keys | {"quantization_config": awq})
    check_fit(ON_GPU, shape, gpus(1, 12))
    assert remedies(refusal(ON_GPU, gpus(2, 6), shape)) == ["--tensor-parallel-size 2"]
    assert "choose a smaller model" in refusal(ON_GPU, gpus(1, 6), shape)


def test_memory_that_other_processes_hold_is_named():
    assert "70.00 of the GPU's 80.00 GiB are in use" in refusal(ON_GPU, Room(10 * GIB, 80 * GIB, 1))
    assert "in use" not in refusal(ON_GPU, Room(47 * GIB, 48 * GIB, 1))
