"""Measures what a GPU worker needs of its machine. `needs.py` judges the results.

Both use the standard library alone, so that they can run before anything is installed.
"""

import ctypes
import os
import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

LIBCUDA = "libcuda.so.1"
WSL_LIBRARIES = "usr/lib/wsl/lib"  # Windows puts its driver's libraries here.
_LDCONFIG = "/sbin/ldconfig"
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # As PCI numbers them
_PROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # Of CUdevice_attribute
_TOOL_TIMEOUT_S = 60

Version = tuple[int, int]


class Card(NamedTuple):
    name: str
    capability: Version
    num_processors: int


class Hardware(NamedTuple):
    """What the kernel shows, whether or not a driver works."""

    has_card: bool = False
    kernel_driver: str | None = None  # The version of NVIDIA's module, if it is loaded
    has_device_files: bool = False
    is_wsl: bool = False
    visible: str | None = None  # CUDA_VISIBLE_DEVICES


class Driver(NamedTuple):
    """What libcuda says. In a container, or with a compatibility package, that is what counts."""

    cuda: Version  # The newest that it runs
    error: int = 0  # From cuInit
    cards: tuple[Card, ...] = ()


class TorchBuild(NamedTuple):
    version: str
    cuda: Version | None
    architectures: tuple[str, ...] = ()  # Such as sm_80 and compute_120. Empty if not known.


class Toolchain(NamedTuple):
    """With this, Triton builds the Python modules that load and launch its kernels."""

    compiler: str | None  # As it is named, whether or not it exists
    compiler_error: str | None
    include_folder: str
    has_python_h: bool
    finds_libcuda: bool


def measure_hardware(root: Path = Path("/")) -> Hardware:
    is_wsl = "microsoft" in _read(root / "proc/sys/kernel/osrelease").lower()
    has_device_files = any(root.glob("dev/nvidia[0-9]*"))
    on_bus = any(
        _read(device / "vendor") == _NVIDIA
        and _read(device / "class").startswith(_DISPLAY_CLASS)
        and (device / "driver").resolve().name != "vfio-pci"  # That one is a virtual machine's.
        for device in root.glob("sys/bus/pci/devices/*")
    )
    return Hardware(
        on_bus or has_device_files or (root / WSL_LIBRARIES / LIBCUDA).exists(),
        _read(root / "sys/module/nvidia/version") or None,
        has_device_files,
        is_wsl,
        os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def measure_driver() -> Driver | None:
    """None if there is no libcuda. This takes none of a GPU's memory."""
    try:
        cuda = ctypes.CDLL(LIBCUDA)
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    def describe(device: int) -> Card:
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor, count = (
            ask("cuDeviceGetAttribute", it, device) for it in (_MAJOR, _MINOR, _PROCESSORS)
        )
        return Card(name.value.decode(errors="replace"), (major, minor), count)

    error, version = cuda.cuInit(0), ask("cuDriverGetVersion")
    devices = [] if error else [ask("cuDeviceGet", at) for at in range(ask("cuDeviceGetCount"))]
    return Driver((version // 1000, version % 1000 // 10), error, tuple(map(describe, devices)))


def measure_torch() -> TorchBuild | None:
    """Read the installed torch's versions without importing it. None if there is none."""
    spec = find_spec("torch")
    if not (spec and spec.origin):
        return None
    values = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return TorchBuild(values["__version__"], values["cuda"] and parse_version(values["cuda"]))


def parse_version(text: str) -> Version:
    major, minor, *_ = text.split(".")
    return int(major), int(minor)


def measure_toolchain() -> Toolchain:
    """Look where Triton looks, and try the compiler as Triton calls it."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    include = sysconfig.get_path("include", scheme)
    error = None if compiler is None else _try_compiler(compiler, "stdlib.h", include)
    if compiler is None or error:
        has_python_h = Path(include, "Python.h").exists()
    else:  # The compiler may have other places to look.
        has_python_h = not _try_compiler(compiler, "Python.h", include)
    return Toolchain(compiler, error, include, has_python_h, _finds_libcuda())


def _try_compiler(compiler: str, header: str, include: str) -> str | None:
    """Build a library that includes `header`. Return what went wrong, if anything did."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.c")
        source.write_text(f"#include <{header}>\nint trial;\n")
        command = [compiler, str(source), "-shared", "-fPIC", f"-I{include}", "-o", f"{source}.so"]
        try:
            result = subprocess.run(command, capture_output=True, timeout=_TOOL_TIMEOUT_S)
        except OSError as error:
            return error.strerror
        except subprocess.TimeoutExpired:
            return f"it did not end in {_TOOL_TIMEOUT_S} s"
    if result.returncode == 0:
        return None
    first, _, _ = result.stderr.decode(errors="replace").strip().partition("\n")
    return first.replace(f"{folder}/", "")[:200] or f"it ended with status {result.returncode}"


def _finds_libcuda() -> bool:
    folders = [os.environ.get("TRITON_LIBCUDA_PATH")]
    with suppress(OSError, subprocess.SubprocessError):  # Triton then looks nowhere else either.
        cache = subprocess.check_output([_LDCONFIG, "-p"], timeout=_TOOL_TIMEOUT_S)
        lines = cache.decode(errors="replace").splitlines()
        cached = [os.path.dirname(line.split()[-1]) for line in lines if LIBCUDA in line]
        folders += cached or os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return any(Path(folder, LIBCUDA).exists() for folder in folders if folder)


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
