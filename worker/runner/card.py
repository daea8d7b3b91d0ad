"""The GPU that a worker runs on: whether it can be used, and the size of step that suits it."""

import platform
from collections.abc import Iterator, Sequence
from functools import cache

import torch

from warmfleet.worker.runner import machine, needs
from warmfleet.worker.runner.machine import Card, TorchBuild
from warmfleet.worker.runner.survey import survey_machine

# Dense 16-bit operations a second of one streaming multiprocessor, from NVIDIA's data sheets
_PROCESSOR_FLOPS = {(8, 0): 2.9e12, (9, 0): 7.5e12, (10, 0): 15e12, (10, 3): 15e12}
_OTHER_PROCESSOR_FLOPS = 1.3e12  # Desktop and inference cards lie within a factor of two of this.
# Running streams wait for a whole step, so a step gets tokens in proportion to the card's speed.
# The least is what graphs cover. Past the most, products are no more efficient.
_STEP_TOKENS_PER_FLOPS = 10 / 1e12
_STEP_TOKENS = (1024, 2048, 4096, 8192)


def gpu_is_present() -> bool:
    """Whether this process is meant to have an NVIDIA GPU, be it usable or not."""
    if torch.cuda.is_available():
        return True
    survey = survey_machine()
    return survey is not None and not survey.withheld


def check_gpu(indices: Sequence[int] | None = None) -> None:
    """Raise ValueError with all that keeps a worker from these GPUs, or from the current one."""
    try:
        problems = list(_problems(indices)) if torch.cuda.is_available() else _why_unavailable()
    except RuntimeError as error:  # CUDA starts at the first question about a device.
        problems = _why_unavailable(_first_line(error))
    if problems:
        raise ValueError(needs.report(platform.node(), problems))


def measure_card(index: int = 0) -> Card:
    gpu = torch.cuda.get_device_properties(index)
    return Card(gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count)


def peak_flops(card: Card) -> float:
    return card.num_processors * _PROCESSOR_FLOPS.get(card.capability, _OTHER_PROCESSOR_FLOPS)


def step_tokens(card: Card) -> int:
    """The default of --max-batch-tokens."""
    wanted = peak_flops(card) * _STEP_TOKENS_PER_FLOPS
    return max((size for size in _STEP_TOKENS if size <= wanted), default=_STEP_TOKENS[0])


def _problems(indices: Sequence[int] | None) -> Iterator[str]:
    from triton import knobs

    cards = {index: measure_card(index) for index in indices or [torch.cuda.current_device()]}
    for index, card in cards.items():
        yield from needs.card_problems(index, card, _torch_build())
        try:
            free, total = torch.cuda.mem_get_info(index)
        except RuntimeError as error:
            yield needs.cannot_open(index, _first_line(error))
        else:  # What this process has taken for its own engines is not in the way.
            own = torch.cuda.memory_reserved(index)
            yield from needs.memory_problems(index, free + own, total)
    if knobs.runtime.interpret:  # The interpreter compiles nothing.
        return
    yield from needs.toolchain_problems(_toolchain(), has_driver=True)
    is_blackwell = any(card.capability >= needs.BLACKWELL for card in cards.values())
    if is_blackwell and (driver := machine.measure_driver()):
        assembler = machine.parse_version(knobs.nvidia.ptxas_blackwell.version)
        yield from needs.assembler_problems(assembler, driver)


def _why_unavailable(error: str = "it finds no GPU") -> list[str]:
    driver = machine.measure_driver()  # Its start may make the device files, so it goes first.
    hardware, build = machine.measure_hardware(), _torch_build()
    problems = needs.problems_without_torch(hardware, driver, build, _toolchain())
    if not any(needs.driver_problems(hardware, driver, build)):
        problems.insert(0, needs.torch_fails(build, error))
    return problems


def _torch_build() -> TorchBuild:
    if not (cuda := torch.version.cuda):
        return TorchBuild(torch.__version__, None)
    architectures = tuple(torch.cuda.get_arch_list())
    return TorchBuild(torch.__version__, machine.parse_version(cuda), architectures)


_toolchain = cache(machine.measure_toolchain)  # It runs the compiler.


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
