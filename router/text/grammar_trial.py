"""Tries out a client's grammar in a process that may die.

llguidance overflows its stack on a long chain of `$ref`, and works for minutes on an object with
thousands of optional members. No thread can be saved from either. So a helper process loads the
tokenizer once and forks judges, which have limits on their time and their stack. A judge takes one
grammar after another until one kills it.
"""

import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from hashlib import sha256

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_CPU_S = 0.5
STACK_BYTES = 2**20  # Well below that of the worker's threads.
WAIT_S = 60
MAX_VERDICTS = 4096
TOO_COMPLEX = f"it is too complex: compiling it takes over {MAX_CPU_S} s or recurses too deeply"


class GrammarTrial:
    """Safe to use from several threads. The helper starts at the first grammar."""

    def __init__(self, tokenizer_json: Callable[[], str]) -> None:
        self._tokenizer_json = tokenizer_json
        self._lock = threading.Lock()
        self._helper: subprocess.Popen[bytes] | None = None
        self._idle: list[socket.socket] = []
        self._verdicts: dict[bytes, str] = {}  # By digest, the least recently used first.

    def problem(self, grammar: str) -> str:
        """What is wrong with a grammar, or "". Raises OSError if no judge hears it."""
        digest = sha256(grammar.encode(errors="surrogatepass")).digest()
        if (verdict := self._verdicts.get(digest)) is None:
            verdict = self._hear(grammar)
        with self._lock:
            self._verdicts.pop(digest, None)
            self._verdicts[digest] = verdict
            if len(self._verdicts) > MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict

    def _hear(self, grammar: str) -> str:
        with ExitStack() as cleanup:
            judge = cleanup.enter_context(self._take_judge())
            judge.sendall(_line(grammar))
            with judge.makefile("rb") as reader:
                verdict = reader.readline()
            if not verdict:
                return TOO_COMPLEX
            cleanup.pop_all()
        with self._lock:
            self._idle.append(judge)
        return json.loads(verdict)

    def _take_judge(self) -> socket.socket:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._helper is None or self._helper.poll() is not None:
                self._start()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
        ours.settimeout(WAIT_S)
        return ours

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        weakref.finalize(self, self._control.close)  # The helper ends when this closes.
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
            )
        assert self._helper.stdin is not None
        with self._helper.stdin as pipe:
            pipe.write(self._tokenizer_json().encode())


def _line(text: str) -> bytes:
    return json.dumps(text).encode() + b"\n"


def _serve(control: socket.socket, tokenizer: LLTokenizer) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            if os.fork() == 0:
                control.close()
                thread = threading.Thread(target=_judge, args=(client, tokenizer))
                thread.start()
                thread.join()
                os._exit(0)


def _judge(client: socket.socket, tokenizer: LLTokenizer) -> None:
    limits = LLParserLimits(verbose_errors=False)
    for line in client.makefile("rb"):
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_S)
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits)
        matcher.compute_bitmask()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        client.sendall(_line(_reword(matcher.get_error()) if matcher.is_error() else ""))


def _reword(error: str) -> str:
    """llguidance's message, without its listing of a grammar that the client did not write."""
    if error.startswith("NoExtension"):
        return "no text can match it"
    if "regex parse error" in error:
        return "invalid pattern: " + error.rpartition("\nerror: ")[2].partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0])[:400]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server.
    # A trial never reaches the end of a text, so any token may stand for it.
    _serve(
        socket.socket(fileno=int(sys.argv[1])),
        LLTokenizer(sys.stdin.buffer.read().decode(), eos_token=0),
    )
