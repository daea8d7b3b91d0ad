"""Programs written against a release keep importing."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.harness import ROOT
from warmfleet.compat.table import RENAMED

_LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()[1:]
RELEASED = {module: names for module, *names in map(str.split, _LINES)}
# Internals that a redesign replaced.
REPLACED = {
    "cluster.link": {
        *("pack_tokens", "unpack_tokens"),
        *("pack_request", "unpack_request", "unpack_progress"),
    },
    "kernels.cpu.backend": {"Buffers"},
    "kernels.gpu.pointwise": {"add_norm"},
    "kernels.interface": {"Linear", "Layer", "Parameters"},
    "router.text.grammar": {"MAX_TRIALS", "MAX_WAITING"},
    "router.text.reasoning": {"ReasoningParser"},
    "router.text.tools_parser": {"PUNCTUATION"},
    "worker.cache.conversations": {"MAX_VISITS", "MAX_RETURNS", "MARGIN_TOKENS"},
    "worker.model.config": {"DEFAULTS"},
    "worker.runner.blocks": {"merge_copies"},
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_imports_with_its_names(path):
    if "gpu" in path or "graphs" in path:
        pytest.importorskip("triton")
    module = import_module(f"warmfleet.{path}")
    assert {name for name in RELEASED[path] if not hasattr(module, name)} == REPLACED.get(
        path, set()
    )


def test_an_old_path_gives_the_same_module_as_the_new_one():
    for old, new in RENAMED.items():
        if ":" not in old:
            assert import_module(f"warmfleet.{old}") is import_module(f"warmfleet.{new}")


@pytest.mark.parametrize(
    "statement",
    [
        "from warmfleet.cluster import local; local.serve",
        "from warmfleet.cluster.replay.trace import TraceRecorder",
        "import warmfleet.router.rules as rules; rules.Worker",
        "from warmfleet.kernels.reference import Plan",
        "from warmfleet.kernels.cpu.native import FEATURES",
        "from warmfleet.worker.engine import Engine; Engine.skip_steps",
    ],
)
def test_an_old_name_works_as_a_programs_first_import(statement):
    assert subprocess.run([sys.executable, "-c", statement], cwd=ROOT).returncode == 0


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError, match="Nothing"):
        from warmfleet.cluster.link import Nothing  # noqa: F401
