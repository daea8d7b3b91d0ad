"""What a GPU worker needs of its machine is measured, and each lack is named with its remedy."""

import re
import shutil
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.worker.stub_machine import (
    CARD,
    LOADED,
    MODULE,
    WSL,
    build_libcuda,
    needs_gcc,
    write_root,
)
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.runner import card, machine, needs
from warmfleet.worker.runner.fit import Room, measure_gpus
from warmfleet.worker.runner.machine import Card, Driver, TorchBuild
from warmfleet.worker.runner.memory import GIB

pytestmark = needs_gcc

CUDA_13, CUDA_12 = TorchBuild("2.13.0", (13, 0)), TorchBuild("2.13.0+cu126", (12, 6))
WSL_CARD = WSL | {"usr/lib/wsl/lib/libcuda.so.1": ""}


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    return build_libcuda(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("CC", "CUDA_VISIBLE_DEVICES", "TRITON_LIBCUDA_PATH", "LD_LIBRARY_PATH", "CPATH"):
        monkeypatch.delenv(name, raising=False)
    card._toolchain.cache_clear()
    yield
    card._toolchain.cache_clear()


@pytest.fixture
def set_driver(monkeypatch, libcuda):
    def set_driver(facts):
        monkeypatch.setattr(machine, "LIBCUDA", str(libcuda) if facts else "libabsent.so")
        monkeypatch.setenv("STUB_DRIVER", facts or "")

    return set_driver


@pytest.mark.parametrize(
    ("files", "driver", "visible", "build", "expected"),
    [
        (LOADED, "0 13000 90", None, CUDA_13, []),
        (LOADED, "0 12020 80", None, CUDA_12, []),  # A driver runs all of its major version.
        (WSL_CARD, "0 13010 89", None, CUDA_13, []),
        (LOADED, "0 12080 90", None, CUDA_13, ["570.86.15 .* 12.8.* 580 .*compat-13-0.*CUDA 12"]),
        (LOADED, "0 12080 120", None, CUDA_13, [r"580 .* LD_LIBRARY_PATH\.$"]),
        (WSL_CARD, "0 12080 89", None, CUDA_13, ["580 or later in Windows, or install"]),
        (LOADED, "0 13000 90", None, TorchBuild("2.13.0+cpu", None), ["reinstall torch==2.13.0`"]),
        ({}, None, None, CUDA_13, ["no NVIDIA GPU.*--gpus all"]),
        (WSL, None, None, CUDA_13, ["in Windows, and none in Linux"]),
        (CARD, None, None, CUDA_13, ["no driver for it. Install NVIDIA's driver 580"]),
        (CARD, "100 13000", None, CUDA_13, ["modprobe nvidia"]),
        (CARD | MODULE, None, None, CUDA_13, ["The host has a GPU.*--gpus all"]),
        (LOADED, None, None, CUDA_13, ["NVIDIA_DRIVER_CAPABILITIES"]),
        (LOADED, "803 13000", None, CUDA_13, ["different versions.*Reboot"]),
        (LOADED, "803 12080", None, CUDA_13, ["different versions", "needs CUDA 13"]),
        (LOADED, "804 13000", None, CUDA_13, ["cuda-compat package"]),
        (LOADED, "802 13000", None, CUDA_13, ["fabricmanager"]),
        (LOADED, "34 0", None, CUDA_13, ["stubs"]),
        (LOADED, "999 13000", None, CUDA_13, ["error 999.*nvidia_uvm"]),
        (LOADED, "100 13000", "", CUDA_13, ["hides every GPU"]),
        (LOADED, "100 13000", "-1", CUDA_13, ["hides every GPU"]),
        (LOADED, "100 13000", "7", CUDA_13, ["CUDA_VISIBLE_DEVICES=7.*MIG-<uuid>"]),
        (LOADED, "100 13000", None, CUDA_13, ["MIG mode needs an instance"]),
    ],
)
def test_driver(files, driver, visible, build, expected, tmp_path, monkeypatch, set_driver):
    set_driver(driver)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    hardware = machine.measure_hardware(write_root(tmp_path, files))
    problems = list(needs.driver_problems(hardware, machine.measure_driver(), build))
    assert len(problems) == len(expected) and all(map(re.search, expected, problems)), problems


def test_only_a_display_card_that_no_virtual_machine_has_is_a_gpu(tmp_path):
    def has_card(name, files):
        return machine.measure_hardware(write_root(tmp_path / name, files)).has_card

    assert has_card("plain", CARD)
    assert not has_card("audio", CARD | {"sys/bus/pci/devices/a/class": "0x040300\n"})
    assert not has_card("other", CARD | {"sys/bus/pci/devices/a/vendor": "0x1002\n"})
    (tmp_path / "plain/sys/bus/pci/devices/a/driver").symlink_to("../../drivers/vfio-pci")
    assert not has_card("plain", {})


def test_the_drivers_cards_and_torchs_versions_are_read(set_driver):
    set_driver("0 12080 75 120")
    cards = Card("Stub 75", (7, 5), 40), Card("Stub 120", (12, 0), 40)
    assert machine.measure_driver() == Driver((12, 8), 0, cards)
    assert machine.measure_torch()[:2] == card._torch_build()[:2]


@pytest.mark.parametrize(
    ("capability", "architectures", "problem"),
    [
        ((7, 5), "sm_75 sm_80", "kernels need 8.0"),
        ((8, 9), "sm_80 sm_86 sm_90", None),
        ((12, 0), "sm_80 sm_90", "has code only for sm_80 sm_90"),
        ((12, 0), "sm_80 sm_90 compute_90", None),
        ((8, 0), "sm_86 compute_90", "has code only"),
        ((10, 3), "sm_100a", "has code only"),
        ((10, 0), "sm_100a", None),
    ],
)
def test_card(capability, architectures, problem):
    build = CUDA_13._replace(architectures=tuple(architectures.split()))
    problems = list(needs.card_problems(0, Card("It", capability, 1), build))
    assert [problem in it for it in problems] == ([True] if problem else [])


def toolchain_problems():
    return list(needs.toolchain_problems(machine.measure_toolchain(), has_driver=False))


def test_a_missing_or_broken_compiler_is_found_by_trying_it(monkeypatch, tmp_path):
    gcc = shutil.which("gcc")
    assert toolchain_problems() == []
    (tmp_path / "bare").write_text(f'#!/bin/sh\nexec {gcc} -nostdinc "$@"\n')
    (tmp_path / "bare").chmod(0o755)
    for name, cause in [(tmp_path / "bare", "stdlib.h"), ("ccache gcc", "No such file")]:
        monkeypatch.setenv("CC", str(name))
        (problem,) = toolchain_problems()
        assert cause in problem and "libc6-dev" in problem
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    (problem,) = toolchain_problems()
    assert "no gcc or clang" in problem


def test_python_h_counts_wherever_the_compiler_finds_it(monkeypatch, tmp_path):
    real = sysconfig.get_path("include")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    (problem,) = toolchain_problems()
    assert re.search(rf"not in {tmp_path}.*install python3\.\d+-dev`", problem)
    monkeypatch.setenv("CPATH", real)
    assert toolchain_problems() == []


@pytest.mark.parametrize("variable", [None, "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"])
def test_libcuda_is_found_where_triton_finds_it(variable, monkeypatch, libcuda):
    from triton.backends.nvidia.driver import libcuda_dirs

    if variable:
        monkeypatch.setenv(variable, str(libcuda.parent))
    try:
        by_triton = bool(libcuda_dirs.__wrapped__())
    except AssertionError:
        by_triton = False
    assert machine._finds_libcuda() == by_triton and (by_triton or not variable)


def test_build_engine_lists_every_problem_before_it_reads_a_file(monkeypatch, set_driver):
    set_driver("0 12080 75")
    monkeypatch.setenv("CC", "absent")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(card, "_torch_build", lambda: CUDA_13)
    shape = ModelConfig(1, 64, 64, 2, 2, 32, 100, 100)
    with pytest.raises(ValueError, match=r"(?s)580.*\n- GPU 0.*7\.5.*\n- .*'absent'.*--device cpu"):
        build_engine(EngineConfig(Path("absent"), device="cuda", model=shape))


@pytest.fixture
def set_gpus(monkeypatch, libcuda):
    """Have torch see GPUs of 24 GiB. Each has a capability, and its free GiB or an error."""

    def set_gpus(*gpus):
        def describe(index):
            major, minor = gpus[index][0]
            return SimpleNamespace(name="It", major=major, minor=minor, multi_processor_count=1)

        def memory(index):
            if isinstance(free := gpus[index][1], str):
                raise RuntimeError(free)
            return int(free * GIB), 24 * GIB

        answers = {"is_available": lambda: True, "device_count": lambda: len(gpus)}
        answers |= {"get_device_properties": describe, "mem_get_info": memory}
        for name, answer in (answers | {"memory_reserved": lambda _: 0}).items():
            monkeypatch.setattr(torch.cuda, name, answer)

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(libcuda.parent))
    return set_gpus


def test_only_the_gpus_that_workers_will_take_are_judged(set_gpus):
    busy = "CUDA error: out of memory\nMore."
    set_gpus(((8, 9), 23), ((8, 6), 9), ((6, 1), 23), ((8, 9), 0.5), ((8, 9), busy))
    assert measure_gpus(2) == Room(9 * GIB, 24 * GIB, 5)
    with pytest.raises(ValueError) as caught:
        measure_gpus(None)
    _, old, full, closed, _ = str(caught.value).splitlines()
    assert "GPU 2" in old and "GPU 3 has 0.50 GiB free: 23.50 of" in full
    assert "GPU 4 cannot be opened (CUDA error: out of memory)" in closed


def test_blackwell_needs_a_driver_for_tritons_assembler_too(set_gpus, set_driver):
    set_gpus(((12, 0), 23))
    set_driver("0 13000 120")
    card.check_gpu([0])
    set_driver("0 11080 120")
    with pytest.raises(ValueError, match="TRITON_PTXAS_BLACKWELL_PATH"):
        card.check_gpu([0])
