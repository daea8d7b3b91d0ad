"""Judges whether a machine can run a GPU worker. Each problem is a text that ends with its remedy.

It takes the facts that `machine.py` measures, and like it needs nothing installed.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from warmfleet.worker.runner.machine import (
    LIBCUDA,
    WSL_LIBRARIES,
    Card,
    Driver,
    Hardware,
    Toolchain,
    TorchBuild,
    Version,
)

MIN_CAPABILITY = (8, 0)
BLACKWELL = (10, 0)  # From here on, Triton assembles its kernels with a newer CUDA.
PYPI_TORCH = TorchBuild("from PyPI", (13, 0))
ON_THE_CPU = "To serve on the CPU instead, give --device cpu, or `device: cpu` in a config."

# A driver runs every CUDA of its own major version. This is the first driver for each.
_FIRST_DRIVER = {12: 525, 13: 580}
_NO_DEVICE, _INVALID_DEVICE = 100, 101
_IN_A_CONTAINER = (
    "Start a container with `--gpus all` and NVIDIA's container toolkit, or give a pod a limit of "
    "nvidia.com/gpu."
)
# What cuInit's errors mean.
_INIT_ERRORS = {
    34: f"The {LIBCUDA} that loads is the CUDA toolkit's stub. Take its `stubs` folder out of "
    "LD_LIBRARY_PATH.",
    802: "The driver is waiting for the NVLink switches. Start nvidia-fabricmanager, in the "
    "driver's own version.",
    803: f"{LIBCUDA} and the kernel's driver are of different versions, as after an upgrade. "
    "Reboot, or take a stale cuda-compat folder out of LD_LIBRARY_PATH.",
    804: f"The {LIBCUDA} that loads is from a cuda-compat package, which this card cannot use. "
    "Remove that package, and upgrade the host's driver.",
}


class Packages(NamedTuple):
    apt: str
    dnf: str


_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
COMPILER, HEADERS = Packages("gcc libc6-dev", "gcc"), Packages(f"{_PYTHON}-dev", f"{_PYTHON}-devel")


def problems_without_torch(
    hardware: Hardware, driver: Driver | None, torch: TorchBuild, tools: Toolchain
) -> list[str]:
    """All that can be told when torch finds no GPU, or is not yet installed."""
    problems = list(driver_problems(hardware, driver, torch))
    for index, card in enumerate(driver.cards if driver else ()):
        problems += card_problems(index, card, torch)
    return [*problems, *toolchain_problems(tools, has_driver=driver is not None)]


def report(host: str, problems: Iterable[str]) -> str:
    return "\n".join([f"Cannot use a GPU on {host}:", *(f"- {it}" for it in problems), ON_THE_CPU])


def withheld(hardware: Hardware) -> str | None:
    """Why the machine's card is not meant for this process, if somebody has seen to that."""
    if hardware.visible is not None and re.fullmatch(r"|-.*|NoDevFiles|none", hardware.visible):
        return f"CUDA_VISIBLE_DEVICES is {hardware.visible!r}, which hides every GPU. Unset it."
    if hardware.has_card and hardware.kernel_driver and not hardware.has_device_files:
        return f"The host has a GPU, but /dev/nvidia0 and its like are missing. {_IN_A_CONTAINER}"
    return None


def driver_problems(hardware: Hardware, driver: Driver | None, torch: TorchBuild) -> Iterator[str]:
    needed = torch.cuda or PYPI_TORCH.cuda
    assert needed
    if driver is None or not driver.cards:
        yield _why_no_card(hardware, driver, _driver_for(needed))
    if driver and 0 < driver.cuda[0] < needed[0]:
        yield _old_driver(hardware, driver, torch if torch.cuda else PYPI_TORCH, needed)
    if torch.cuda is None:
        yield (
            f"torch {torch.version} is built without CUDA. Install PyPI's build in its place: "
            f"`{sys.executable} -m pip install --force-reinstall "
            f"torch=={torch.version.partition('+')[0]}`, with no other index set."
        )


def _why_no_card(hardware: Hardware, driver: Driver | None, wanted: str) -> str:
    if driver and driver.error in _INIT_ERRORS:
        return _INIT_ERRORS[driver.error]
    if reason := withheld(hardware):
        return reason
    if hardware.is_wsl and (driver is None or not hardware.has_card):
        return (
            f"WSL has no NVIDIA driver from Windows. Install {wanted} in Windows, and none in "
            f"Linux. Then run `wsl --shutdown`, and see that /{WSL_LIBRARIES} is a library path."
        )
    if driver is None and not hardware.has_card:
        return f"There is no NVIDIA GPU here. Use a machine that has one. {_IN_A_CONTAINER}"
    if driver is None and hardware.has_device_files:
        return (
            f"The GPU is here, but the driver's {LIBCUDA} is not. Install the driver's compute "
            "libraries. In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        )
    if driver is None:
        return f"There is an NVIDIA GPU, but no driver for it. Install {wanted}, and reboot."
    if hardware.has_card and not (hardware.has_device_files or hardware.is_wsl):
        return (
            "The driver is installed, but its kernel module is not loaded. Reboot, or run `sudo "
            "modprobe nvidia`. Secure Boot, nouveau or a new kernel can keep it from loading."
        )
    if driver.error not in (0, _NO_DEVICE, _INVALID_DEVICE):
        return (
            f"The driver does not start: cuInit gives error {driver.error}. See what `nvidia-smi` "
            "and `dmesg` say. Reloading the nvidia_uvm module, or a reboot, often cures it."
        )
    if hardware.visible:
        return (
            f"CUDA finds no GPU under CUDA_VISIBLE_DEVICES={hardware.visible}. Name one that "
            "`nvidia-smi -L` lists. On a card in MIG mode, name an instance, as MIG-<uuid>."
        )
    return (
        "The driver finds no GPU. See that `nvidia-smi -L` lists one, and that this user may open "
        "/dev/nvidia*. A card in MIG mode needs an instance: `sudo nvidia-smi mig -cgi PROFILE -C`."
    )


def _old_driver(hardware: Hardware, driver: Driver, torch: TorchBuild, needed: Version) -> str:
    name = f"Driver {hardware.kernel_driver}" if hardware.kernel_driver else "The driver"
    place = "in Windows" if hardware.is_wsl else "on the host"
    remedies = [f"Install {_driver_for(needed)} {place}"]
    if not hardware.is_wsl:
        package = f"cuda-compat-{needed[0]}-{needed[1]}"
        remedies.append(f"on a data-centre card put NVIDIA's {package} on LD_LIBRARY_PATH")
    if driver.cuda[0] in _FIRST_DRIVER and all(it.capability < BLACKWELL for it in driver.cards):
        remedies.append(f"install PyTorch's own build of torch for CUDA {driver.cuda[0]}")
    return (
        f"{name} runs CUDA up to {_dotted(driver.cuda)}, and torch {torch.version} needs CUDA "
        f"{needed[0]}. {', or '.join(remedies)}."
    )


def torch_fails(torch: TorchBuild, error: str) -> str:
    return (
        f"The driver works, but torch {torch.version} cannot use it ({error}). Take other CUDA "
        "libraries out of LD_LIBRARY_PATH, or reinstall torch."
    )


def cannot_open(index: int, error: str) -> str:
    return (
        f"GPU {index} cannot be opened ({error}). Another process may have all its memory, or hold "
        "it in exclusive mode. Stop the processes that `nvidia-smi` lists."
    )


def card_problems(index: int, card: Card, torch: TorchBuild) -> Iterator[str]:
    name = f"GPU {index}, {card.name}, has compute capability {_dotted(card.capability)}"
    if card.capability < MIN_CAPABILITY:
        yield (
            f"{name}, and the kernels need {_dotted(MIN_CAPABILITY)}. Use an A100, A10, L4, RTX "
            "30 series or later card, and leave this one out of CUDA_VISIBLE_DEVICES."
        )
    elif torch.architectures and not _has_code(torch.architectures, card.capability):
        yield (
            f"{name}, and torch {torch.version} has code only for {' '.join(torch.architectures)}. "
            "Install a build of torch for this card, such as one for a later CUDA."
        )


def _has_code(architectures: Sequence[str], capability: Version) -> bool:
    """Machine code runs on later cards of its generation, and PTX on all later cards."""
    found = re.findall(r"(sm|compute)_(\d+)(\d)(a?)", " ".join(architectures))
    for kind, major, minor, is_specific in found:
        target = int(major), int(minor)
        carries_over = not is_specific and (kind == "compute" or target[0] == capability[0])
        if target == capability or (target < capability and carries_over):
            return True
    return False


def assembler_problems(assembler: Version, driver: Driver) -> Iterator[str]:
    """`assembler` is the CUDA version of the ptxas that Triton has for Blackwell cards."""
    if driver.cuda[0] < assembler[0]:
        yield (
            f"Triton builds this card's kernels with CUDA {_dotted(assembler)}, and the driver "
            f"runs up to {_dotted(driver.cuda)}. Install {_driver_for(assembler)}, or set "
            "TRITON_PTXAS_BLACKWELL_PATH to the ptxas of the driver's CUDA."
        )


def memory_problems(index: int, free: int, total: int) -> Iterator[str]:
    """Refuses only a card with room for no model. `fit.py` weighs the one that is asked for."""
    if free < min(2**30, total // 10):
        yield f"GPU {index} has {free / 2**30:.2f} GiB free: {held_by_others(free, total)}."


def held_by_others(free: int, total: int) -> str:
    return (
        f"{(total - free) / 2**30:.2f} of the GPU's {total / 2**30:.2f} GiB are in use. Stop the "
        "processes that `nvidia-smi` lists, or choose another GPU with CUDA_VISIBLE_DEVICES"
    )


def toolchain_problems(tools: Toolchain, has_driver: bool) -> Iterator[str]:
    if tools.compiler is None:
        yield f"Triton needs a C compiler, and PATH has no gcc or clang. {_install(COMPILER)}."
    elif tools.compiler_error:
        yield (
            f"Triton needs a C compiler, and {tools.compiler!r} fails ({tools.compiler_error}). "
            f"{_install(COMPILER)}, or set CC to the path of one that works."
        )
    if not tools.has_python_h:
        folder = tools.include_folder
        yield f"Triton needs Python.h, which is not in {folder}. {_install(HEADERS)}."
    if has_driver and not tools.finds_libcuda:
        yield (
            f"Triton cannot find {LIBCUDA} to link with. Run `sudo ldconfig`, or set "
            "TRITON_LIBCUDA_PATH to the folder that has it."
        )


def missing_packages(tools: Toolchain) -> list[Packages]:
    has_compiler = tools.compiler is not None and not tools.compiler_error
    return [it for it, has in ((COMPILER, has_compiler), (HEADERS, tools.has_python_h)) if not has]


def _install(packages: Packages) -> str:
    return f"Run `sudo apt-get install {packages.apt}` or `sudo dnf install {packages.dnf}`"


def _driver_for(cuda: Version) -> str:
    first = _FIRST_DRIVER.get(cuda[0])
    return f"NVIDIA's driver {first} or later" if first else f"NVIDIA's driver for CUDA {cuda[0]}"


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
