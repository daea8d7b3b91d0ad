"""Looks at a machine without torch: before it is installed, or where no GPU was counted."""

import platform
from typing import NamedTuple

from warmfleet.worker.runner import machine, needs
from warmfleet.worker.runner.machine import Toolchain


class Survey(NamedTuple):
    """What a machine with an NVIDIA card would say to a GPU worker."""

    host: str
    withheld: str | None  # Why the card is not meant for this process
    driver_works: bool
    toolchain: Toolchain
    problems: list[str]


def survey_machine() -> Survey | None:
    """None if there is no NVIDIA card."""
    if not machine.measure_hardware().has_card:
        return None
    driver = machine.measure_driver()  # Its start may make the device files, so look again.
    hardware, tools = machine.measure_hardware(), machine.measure_toolchain()
    torch = machine.measure_torch() or needs.PYPI_TORCH
    problems = needs.problems_without_torch(hardware, driver, torch, tools)
    works = bool(driver and driver.cards)
    return Survey(platform.node(), needs.withheld(hardware), works, tools, problems)
