"""Seeded requests, and clients that read them as the HTTP layer does and check every token."""

import asyncio
from collections import Counter
from functools import partial

from tests.worker.toy import uncached_output, uncached_scores
from warmfleet.router.backend import Job, Refusal
from warmfleet.worker.protocol import Choice, Output, Sampling

VOCAB_SIZE = 1000
PROMPT_COUNTS = ("requests", "prompt_tokens", "cached_tokens")
WEIGHTS = {"a": 1.0, "b": 3.0, "c": 0.5}


class Traffic:
    """Prompts that share a few prefixes."""

    def __init__(self, random, lengths):
        self.random = random
        self._prefixes = [self._tokens(length) for length in lengths]

    def job(self, router_name):
        """Tenants belong to a router, so that the totals show what became of each one's entries."""
        random = self.random
        sampling = Sampling(
            max_tokens=random.choice([0, 1, 4, 12, 24, 36]),
            temperature=random.choice([0.0, 1.0]),
            seed=random.randrange(100),
            stop_token_ids=tuple(range(20)) if random.random() < 0.2 else (),
        )
        prefix = random.choice(self._prefixes)
        tokens = prefix + self._tokens(random.choice([1, 15, 16, 70]))
        team = [*WEIGHTS][sampling.seed % 4 % 3]
        return Job(
            "simulated",
            tokens,
            sampling,
            tenant=f"{router_name}/{team}",
            weight=WEIGHTS[team],
            n=random.choice([1, 1, 1, 2]),
            prompt_logprobs=0 if random.random() < 0.05 else None,
            cache_prompt=random.random() < 0.95,
            timeout_s=random.choice([None] * 15 + [1.0]),
            marks=[len(prefix), len(tokens) - 1] if sampling.seed % 3 else (),
        )

    def habit(self):
        return self.random.choice(["reads"] * 7 + ["leaves", "stops", "dawdles"])

    def _tokens(self, length):
        return self.random.choices(range(VOCAB_SIZE), k=length)


class Client:
    """One request. It runs in its router's process, so it freezes and dies with it."""

    def __init__(self, router, job, habit):
        self.router, self.job, self.habit = router, job, habit
        self.flight = self.refusal = None
        self.is_open = False
        self.started_s = self.ended_s = None
        self.tokens = [[] for _ in range(job.n)]
        self.finishes, self.scores = {}, []
        self.prompt_day, self.output_days = None, Counter()

    @property
    def usage(self):
        """What it was told, or would be if it were cut off now."""
        if not (self.flight and self.flight.is_admitted):
            return Counter()
        return Counter(
            requests=1,
            prompt_tokens=len(self.job.tokens),
            cached_tokens=self.flight.sources.cached,
            output_tokens=sum(map(len, self.tokens)),
        )

    @property
    def bill(self):
        """Its usage by day, tenant and count."""
        tenant, usage = self.job.tenant, self.usage
        bill = Counter({(self.prompt_day, tenant, name): usage[name] for name in PROMPT_COUNTS})
        bill.update({(day, tenant, "output_tokens"): n for day, n in self.output_days.items()})
        return +bill

    async def run(self):
        clock = asyncio.get_running_loop().time
        self.started_s = clock()
        stream = self.router.fleet.submit(self.job)
        self.flight, self.is_open = stream.flight, True
        self.flight.admit = partial(self._on_admit, self.flight.admit)
        try:
            await self._read(stream)
        except Refusal as refusal:
            self.refusal = refusal
        self.is_open, closing_s = False, clock()
        await stream.close()
        self.ended_s = clock()
        assert self.ended_s - closing_s <= 0.05 or self.router.was_frozen, "Redis held up a reply"

    def _on_admit(self, admit, *arguments, **options):
        self.prompt_day = self.prompt_day or self.router.today()
        admit(*arguments, **options)

    async def _read(self, stream):
        while news := await stream.read():
            assert sum(stream.sources) == len(self.job.tokens) and min(stream.sources) >= 0
            for item in news:
                self._take(item, stream)
            if self.habit == "leaves":
                return
            if self.habit == "stops" and len(self.tokens[0]) > 2:
                stream.stop(0)
                self.finishes.setdefault(0, None)
            if self.habit == "dawdles":
                await asyncio.sleep(1)

    def _take(self, item, stream):
        if not isinstance(item, Output):
            assert item.start == len(self.scores) + 1 and not any(self.tokens)
            self.scores += [score.logprob for score in item.scores]
            return
        assert item.choice not in self.finishes, "a token came after its choice had ended"
        if item.token is not None:
            self.tokens[item.choice].append(item.token)
            self.output_days[self.router.today()] += 1
            stream.count(1)
        if item.finish:
            self.finishes[item.choice] = item.finish

    def check_text(self):
        """What it has is the start of an undisturbed answer, and all of it unless it was cut."""
        job = self.job
        is_whole = self.ended_s is not None and not self.refusal and self.habit != "leaves"
        for number, tokens in enumerate(self.tokens):
            assert number in self.finishes or not is_whole, "an answer ended early"
            if tokens or number in self.finishes:
                wanted, finish = uncached_output(job, Choice(number), 4096, VOCAB_SIZE)
                assert tokens == wanted[: len(tokens)], "a text changed"
                if self.finishes.get(number):
                    assert (tokens, self.finishes[number]) == (wanted, finish), "a text changed"
        if job.prompt_logprobs is not None:
            wanted = [score.logprob for score in uncached_scores(job.tokens)]
            assert self.scores == (wanted if is_whole else wanted[: len(self.scores)])
