"""On a machine with an NVIDIA card, install the C compiler and Python's headers for Triton.

It never installs a driver. With --warn, it then lists what would still stop a GPU worker. Run it
with the Python that will serve. It needs nothing installed, so it goes before any large download.
"""

import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import ModuleType

SCRIPTS = Path(__file__).resolve().parent
_SURVEY_TIMEOUT_S = 180  # A broken driver can hang its caller.


def main(warns: bool) -> None:
    package = sys.modules["warmfleet"] = ModuleType("warmfleet")
    package.__path__ = [str(SCRIPTS.parent)]
    from warmfleet.worker.runner import needs
    from warmfleet.worker.runner.survey import Survey, survey_machine

    def look() -> Survey | None:
        signal.alarm(_SURVEY_TIMEOUT_S)
        found = survey_machine()
        signal.alarm(0)
        return None if found is None or found.withheld else found

    survey = look()
    if survey and (missing := needs.missing_packages(survey.toolchain)):
        names = " ".join(it.apt if shutil.which("apt-get") else it.dnf for it in missing)
        print(f"Installing {names}, which Triton needs.", file=sys.stderr)
        subprocess.run([SCRIPTS / "install-package", *names.split()])
        survey = look()
    if warns and survey and survey.problems:
        print(f"\nWARNING: {needs.report(survey.host, survey.problems)}\n", file=sys.stderr)


if __name__ == "__main__":
    main("--warn" in sys.argv)
