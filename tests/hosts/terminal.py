"""An operator's terminal, into which the commands of docs/deployment.md are pasted unchanged."""

import os
import pty
import re
import select
import subprocess
import time

from tests.harness import ROOT

PROMPT = re.compile(r"<status (\d+)>")


def read_steps():
    """{heading: its blocks of shell} for the sections under "Many machines"."""
    page = (ROOT / "docs/deployment.md").read_text()
    chapter = page.split("\n## Many machines\n")[1].split("\n## ")[0]
    sections = [text.split("\n", 1) for text in chapter.split("\n### ")[1:]]
    return {title: re.findall(r"```sh\n(.*?)```", body, re.DOTALL) for title, body in sections}


class Terminal:
    def __init__(self, folder, variables):
        self._screen, device = pty.openpty()
        subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
            cwd=folder,
            env={**variables, "PS1": "<status $?>", "PS2": "", "TERM": "dumb"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), device),
        )
        self._read_to_prompt(60)

    def follow(self, heading):
        started_s, blocks = time.monotonic(), read_steps()[heading]
        assert blocks, heading
        for block in blocks:
            self.paste(block)
        print(f"{heading}: {time.monotonic() - started_s:.0f} s", flush=True)

    def paste(self, command, timeout_s=2400):
        """It must be one command, such as lines joined by &&, or ssh would swallow the rest."""
        os.write(self._screen, f"{command.rstrip()}\n".encode())
        shown, status = self._read_to_prompt(timeout_s)
        assert status == 0, f"{command}\nended with status {status}:\n{shown[-6000:]}"
        return shown

    def _read_to_prompt(self, timeout_s):
        shown, deadline_s = "", time.monotonic() + timeout_s
        while not (prompt := PROMPT.search(shown)):
            left_s = max(deadline_s - time.monotonic(), 0)
            assert select.select([self._screen], [], [], left_s)[0], f"no prompt:\n{shown[-6000:]}"
            shown += os.read(self._screen, 1 << 16).decode(errors="replace")
        return shown, int(prompt[1])
