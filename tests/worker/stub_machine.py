"""A machine with an NVIDIA card, as far as a look at it can tell: its files, and a libcuda."""

import shutil
import subprocess

import pytest

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

# STUB_DRIVER holds cuInit's error, the CUDA version, and each card's compute capability.
_LIBCUDA = r"""
#include <stdio.h>
#include <stdlib.h>
static int facts[4], count;
int cuInit(unsigned flags) {
    count = sscanf(getenv("STUB_DRIVER"), "%d %d %d %d", facts, facts + 1, facts + 2, facts + 3);
    return facts[0];
}
int cuDriverGetVersion(int *version) { *version = facts[1]; return 0; }
int cuDeviceGetCount(int *found) { *found = count - 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    return snprintf(name, size, "Stub %d", facts[2 + device]) < 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = facts[2 + device];
    *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : 40;
    return 0;
}
"""
CARD = {"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"}
MODULE = {"sys/module/nvidia/version": "570.86.15\n"}
LOADED = CARD | MODULE | {"dev/nvidia0": ""}
WSL = {"proc/sys/kernel/osrelease": "5.15.167.4-microsoft-standard-WSL2\n"}


def build_libcuda(folder):
    path = folder / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=_LIBCUDA, text=True, check=True)
    return path


def write_root(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def looking_at(root):
    """Python that makes its process take `root` for the machine's own files."""
    return (
        "import pathlib; from warmfleet.worker.runner import machine; "
        f"machine.measure_hardware.__defaults__ = (pathlib.Path({str(root)!r}),)\n"
    )
