"""How much longer a step takes for its drafts, as measured on this worker.

No formula would fit every machine. A dense model checks a few tokens almost for free, a mixture
reads more experts for each, and a GPU loses its overlap at the first. So a drafted step is compared
with the last plain step of the same sequences, which cancels out their context and the machine's
load. A draft larger than any that was measured is assumed to be cheap, and so gets tried.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import median

# Steps are of one kind if they have up to so many drafted tokens, and about as many sequences.
SIZES = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 127)
NUM_SAMPLES = 9
MIN_SAMPLES = 4  # Until a kind has this many, each of its steps is followed by a plain one.
MAX_DRAFTED_RUN = 32  # After so many drafted steps comes a plain one, to compare with.
FORGET_STEPS = 1024  # The oldest samples go this often, so that one bad measurement does not last.

Kind = tuple[int, int]  # A class of the number of sequences, and an index in SIZES


def assumed_price(num_seqs: int) -> float:
    """The share of a plain step that one drafted token adds, before it is measured."""
    return 0.5 / (num_seqs + 8)


class StepCosts:
    def __init__(self) -> None:
        # Prices, in units of the assumed one
        self._samples: defaultdict[Kind, deque[float]] = defaultdict(self._new_samples)
        self._prices: dict[Kind, float] = {}
        self._plain_batch: Hashable = None
        self._plain_s = 0.0
        self._compared: set[Kind] = set()  # With that plain step. Its noise must count only once.
        self._drafted_run = MAX_DRAFTED_RUN
        self._num_steps = 0

    @property
    def needs_plain_step(self) -> bool:
        return self._drafted_run >= MAX_DRAFTED_RUN

    def curve(self, num_seqs: int, most: int) -> list[float]:
        """The time of a step with 0 to `most` drafted tokens, in plain steps."""
        costs, unit = [1.0], assumed_price(num_seqs)
        prices = [self._prices.get((num_seqs.bit_length(), i)) for i in range(len(SIZES) + 1)]
        for index in reversed(range(len(SIZES))):  # One that is unmeasured goes by the next larger.
            prices[index] = prices[index + 1] if prices[index] is None else prices[index]
        for count in range(1, most + 1):
            price = prices[bisect_left(SIZES, count)]
            cost = costs[-1] + unit if price is None else 1 + count * price * unit
            costs.append(max(cost, costs[-1]))
        return costs

    def note(self, batch: Hashable, num_seqs: int, num_drafted: int, seconds: float) -> None:
        """Learn from a step that only decoded. `batch` names its sequences."""
        self._num_steps += 1
        if self._num_steps % FORGET_STEPS == 0:
            self._forget()
        if not num_drafted:
            self._plain_batch, self._plain_s, self._drafted_run = batch, seconds, 0
            self._compared.clear()
            return
        self._drafted_run += 1
        kind = num_seqs.bit_length(), bisect_left(SIZES, num_drafted)
        if batch == self._plain_batch and self._plain_s > 0 and kind not in self._compared:
            self._compared.add(kind)
            extra = seconds / self._plain_s - 1
            self._samples[kind].append(extra / num_drafted / assumed_price(num_seqs))
            self._prices[kind] = median(self._samples[kind])
        if seconds > 0 and len(self._samples.get(kind, ())) < MIN_SAMPLES:
            self._drafted_run = MAX_DRAFTED_RUN

    def _forget(self) -> None:
        for kind, samples in list(self._samples.items()):
            samples.popleft()
            if samples:
                self._prices[kind] = median(samples)
            else:
                del self._samples[kind], self._prices[kind]

    @staticmethod
    def _new_samples() -> deque[float]:
        """The assumed price is the first, so that one slow step does not settle the matter."""
        return deque([1.0], NUM_SAMPLES)
