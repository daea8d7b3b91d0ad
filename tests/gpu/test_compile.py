"""Every kernel compiles for real GPUs, in each type and head size, whether or not one is here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.harness import ROOT

# The most shared memory that one program may have. sm_80's kernels are held to the limit of the
# smaller cards that take the same tiles, sm_86 and sm_89.
SHARED_KIB = {80: 99, 90: 227, 100: 227}
QUANTIZED_KIB = {80: 99, 89: 99, 90: 227, 120: 99}
KERNELS = {
    *("_attend", "_merge", "_rotate_and_store", "_norm", "_gate", "pick_kernel"),
    *("_route", "_list_pairs", "_multiply_tile", "_combine"),
    *("_convolve", "_remember", "_step", "_prepare", "_scan", "_norm_and_gate"),
    *("_copy_blocks", "_locate"),
}


@pytest.fixture(scope="module")
def builds():
    def build(target):
        command = [sys.executable, "-m", "tests.gpu.compiler", *str(target).split()]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))

    targets = [*SHARED_KIB, "90 published", *(f"{arch} quantized" for arch in QUANTIZED_KIB)]
    with ThreadPoolExecutor() as pool:
        return dict(zip(targets, pool.map(build, targets), strict=True))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_kernel_compiles_within_shared_memory(builds, arch):
    kernels = builds[arch]["kernels"]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert [k for k in kernels if k["shared_bytes"] > SHARED_KIB[arch] * 1024] == []


@pytest.mark.parametrize("arch", QUANTIZED_KIB)
def test_quantised_products_and_fp8_attention_compile_within_shared_memory(builds, arch):
    kernels = builds[f"{arch} quantized"]["kernels"]
    products = product(["_multiply_row", "_multiply_tile"], ["uint4", "uint8", "e2m1", "e4m3"])
    expected = {*products, ("_attend", None), ("_rotate_and_store", None)}
    assert {(kernel["name"], kernel["code"]) for kernel in kernels} >= expected
    assert [k for k in kernels if k["shared_bytes"] > QUANTIZED_KIB[arch] * 1024] == []


def test_published_models_compile_for_hopper_once_and_with_no_spill(builds):
    kernels, num_late = builds["90 published"]["kernels"], builds["90 published"]["late"]
    assert ({kernel["name"] for kernel in kernels}, num_late) == (KERNELS, 0)
    assert [k for k in kernels if k["shared_bytes"] > SHARED_KIB[90] * 1024] == []
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []


def test_the_experts_products_pipeline_their_loads(builds):
    products = [k for k in builds["90 published"]["kernels"] if k["name"] == "_multiply_tile"]
    assert products and all(kernel["async_loads"] and kernel["wgmma"] for kernel in products)


def test_nothing_spills_on_hopper_but_the_delta_rule_in_float32(builds):
    spilling = [(k["name"], k["precision"]) for k in builds[90]["kernels"] if k["spilled_bytes"]]
    assert set(spilling) <= {("_scan", "ieee")}  # Only for float32, which is for checking.


def test_attention_pipelines_its_loads_and_prefills_with_hoppers_tensor_cores(builds):
    halves = [k for k in builds[90]["kernels"] if k["name"] == "_attend" and k["type"] != "*fp32"]
    assert {kernel["head_dim"] for kernel in halves} == {64, 128, 256, 512}
    assert all(kernel["async_loads"] for kernel in halves)
    assert 2 * sum(kernel["wgmma"] for kernel in halves) == len(halves)  # The wide tiles


def test_no_later_batch_or_layer_compiles_anything(builds):
    assert builds[90]["late"] == 0
