"""A worker's measurements of itself: how fast it computes prompts, and how fast it pulls them."""

from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any

from warmfleet.router.routing.rules import PULL_RETRY_S
from warmfleet.worker.step import Runner, Step, StepResult

_MIN_TIMED_TOKENS = 64  # A smaller step says more about its overhead than about prefill.
_CLOCK_TICK_S = 0.001  # Serve's event loop counts whole milliseconds.


class Rate:
    """Tokens a second, over the last several measurements."""

    def __init__(self) -> None:
        self.tokens = 0.0
        self.seconds = 0.0

    def add(self, num_tokens: int, seconds: float) -> None:
        self.tokens = 0.8 * self.tokens + num_tokens
        self.seconds = 0.8 * self.seconds + seconds

    @property
    def per_s(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


class TimedRunner:
    """Stands between an engine and its runner, and times the steps that compute prompts.

    When steps overlap, the call that launches a step is not the one that waits for it. A step then
    takes from the later of its launch and the landing before it, until it lands. If the host is
    slower than the device, it takes as long as its launch.
    """

    def __init__(self, runner: Runner, max_batch_tokens: int, clock: Callable[[], float]) -> None:
        self.prefill = Rate()
        self._runner = runner
        self._clock = clock
        self._min_tokens = min(_MIN_TIMED_TOKENS, max(max_batch_tokens // 2, 1))
        self._in_flight: deque[tuple[int, float, float]] = deque()
        self._landed_s = -inf

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def launch(self, step: Step) -> None:
        started_s = self._clock()
        self._runner.launch(step)
        lengths = [span.stop - span.start for span in step.spans if not span.draft]
        num_tokens = sum([length for length in lengths if length > 1])
        self._in_flight.append((num_tokens, started_s, self._clock() - started_s))

    def collect(self) -> StepResult:
        result = self._runner.collect()
        num_tokens, started_s, launch_s = self._in_flight.popleft()
        started_s, self._landed_s = max(started_s, self._landed_s), self._clock()
        if num_tokens >= self._min_tokens:
            self.prefill.add(num_tokens, max(self._landed_s - started_s, launch_s))
        return result


class PullRate:
    """How fast a worker comes by the tokens that it sets out to pull.

    What a pull does not bring has to be computed, and that time counts too. Pulls that keep failing
    are therefore slower than computing, and routers stop asking for them.
    """

    def __init__(self) -> None:
        self._wanted, self._missed = Rate(), Rate()
        self._last_s = -inf

    def add(self, num_wanted: int, num_taken: int, started_s: float, ended_s: float) -> None:
        if started_s - self._last_s > PULL_RETRY_S / 2:  # A retry is judged on its own.
            self._wanted, self._missed = Rate(), Rate()
        self._last_s = ended_s
        self._wanted.add(num_wanted, max(ended_s - started_s, _CLOCK_TICK_S))
        self._missed.add(num_wanted - num_taken, 0)

    def per_s(self, prefill_tokens_per_s: float) -> float:
        """0 until there is a measurement, and of prefill too if a pull has missed any tokens."""
        missed = self._missed.tokens
        if not self._wanted.seconds or (missed and not prefill_tokens_per_s):
            return 0.0
        compute_s = missed and missed / prefill_tokens_per_s
        return self._wanted.tokens / (self._wanted.seconds + compute_s)
