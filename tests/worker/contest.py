"""Seeded tenants that keep the real engine saturated, checked for shares and for starvation."""

from collections import Counter
from random import Random

from tests.worker import invariants
from tests.worker.toy import Client, random_shape

# For each thing that may be short: the engine's sizes, and the ranges of a tenant's mean lengths.
SCARCITIES = {
    "slots": ({"num_blocks": 400, "max_batch_tokens": 128}, (2, 8), (4, 14)),
    "prefill": ({"num_blocks": 600, "max_running": 32, "max_batch_tokens": 16}, (8, 40), (1, 1)),
    "blocks": ({"num_blocks": 80, "max_running": 64, "max_batch_tokens": 256}, (8, 14), (6, 12)),
}


class Contest(Client):
    def __init__(self, seed, mode="attention"):
        self.random = random = Random(seed)
        self.scarce = list(SCARCITIES)[seed % len(SCARCITIES)]
        sizes, prompts, answers = SCARCITIES[self.scarce]
        shape = random_shape(random, mode)
        sizes = {"max_running": random.choice([3, 4, 6, 9])} | sizes
        sizes["num_blocks"] *= 1 + shape.row_blocks + shape.recurrent_blocks // 2
        super().__init__(
            overlaps=random.random() < 0.5,
            state_shape=shape,
            block_size=4,
            admission=random.choice(["reserve", "optimistic"]),
            growth_tokens=4,
            **sizes,
        )
        self.weights = dict(zip("ab", random.choice([(3, 1), (1, 3), (1, 1), (2, 3)]), strict=True))
        self._means = {it: (random.randint(*prompts), random.randint(*answers)) for it in "ab"}
        self._work = Counter()
        self.runner.on_launch = self._count_work

    def run(self):
        self._check_shares()
        self._check_a_chat_does_not_wait()
        self._check_the_largest_prompt_is_served()

    def step(self):
        """Each tenant always has more waiting than could start."""
        scheduler = self.engine.scheduler
        waiting = Counter(seq.group.request.tenant for seq in scheduler.waiting)
        for tenant, weight in self.weights.items():
            for _ in range(10 - waiting[tenant]):
                prompt, answer = (
                    self.random.randint((mean + 1) // 2, 3 * mean // 2)
                    for mean in self._means[tenant]
                )
                self._send(tenant, prompt, answer, weight)
        progress = super().step()
        if len(self.runner.steps) % 64 == 0:
            invariants.check_blocks(self.engine)
        for output in progress.outputs:
            if output.finish and self.answers[output.request_id].recomputed:
                self.check(self.answers[output.request_id])
        return progress

    def _send(self, tenant, num_tokens, max_tokens, weight=1):
        """A priority must buy nothing from other tenants."""
        tokens = self.random.choices(range(10**6), k=num_tokens)
        priority = -1000 * (tenant == "a")
        return self.submit(tokens, max_tokens, tenant=tenant, weight=weight, priority=priority)

    def _count_work(self, step):
        """Blocks are counted as the scheduler charges them, with those promised for growth."""
        scheduler, spans = self.engine.scheduler, {it.sequence_id: it for it in step.spans}
        for seq in scheduler.running:
            span, tenant = spans.get(seq.id), seq.group.request.tenant
            if self.scarce == "blocks":
                self._work[tenant] += len(invariants.blocks_of(seq)) + scheduler.door.num_owed(seq)
            elif self.scarce == "slots":
                self._work[tenant] += 1
            elif span:
                self._work[tenant] += span.stop - span.start

    def _check_shares(self):
        for number in range(240):
            if number == 40:
                self._work.clear()
            self.step()
        first, second = (self._work[it] / weight for it, weight in self.weights.items())
        assert 0.9 * second <= first <= 1.1 * second, f"unfair shares of {self.scarce}"

    def _check_a_chat_does_not_wait(self):
        for _ in range(3):
            chat = self._send("chat", 4, 2)
            for _ in range(1 + self.runner.overlaps):
                self.step()
            assert chat.tokens, "a short chat had to wait"
            for _ in range(5):  # It ends, and others take its room.
                self.step()

    def _check_the_largest_prompt_is_served(self):
        length = self.engine.capacity.max_model_len - 4 if self.scarce == "blocks" else 100
        large = self._send("large", length, 4)
        for _ in range(150):
            self.step()
            if large.done:
                return self.check(large)
        raise AssertionError("a large prompt starved")
