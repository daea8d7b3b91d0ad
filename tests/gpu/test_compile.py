"""Every kernel compiles for real GPUs, in each type and head size, whether or not one is here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import ROOT

# The most shared memory that one program may have. sm_80's kernels are held to the limit of the
# smaller cards that take the same tiles, sm_86 and sm_89.
SHARED_KIB = {80: 99, 90: 227, 100: 227}


@pytest.fixture(scope="module")
def builds():
    def build(arch):
        command = [sys.executable, "-m", "tests.gpu.compiler", str(arch)]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_KIB, pool.map(build, SHARED_KIB), strict=True))


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_kernel_compiles_within_shared_memory(builds, arch):
    kernels = builds[arch]["kernels"]
    names = {"_attend", "_merge", "_rotate_and_store", "_add_norm", "_gate", "pick_kernel"}
    assert {kernel["name"] for kernel in kernels} == names
    assert [k for k in kernels if k["shared_bytes"] > SHARED_KIB[arch] * 1024] == []


def test_nothing_spills_on_hopper(builds):
    assert [kernel for kernel in builds[90]["kernels"] if kernel["spilled_bytes"]] == []


def test_attention_pipelines_its_loads_and_prefills_with_hoppers_tensor_cores(builds):
    halves = [k for k in builds[90]["kernels"] if k["name"] == "_attend" and k["type"] != "*fp32"]
    assert len(halves) == 8  # Two types, two head sizes and two tiles.
    assert all(kernel["async_loads"] for kernel in halves)
    assert sum(kernel["wgmma"] for kernel in halves) == 4


def test_no_later_batch_or_layer_compiles_anything(builds):
    assert builds[90]["late"] == 0
