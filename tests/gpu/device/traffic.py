"""Seeded requests, mishaps and pulls for two engines that serve on the simulated device."""

from collections import Counter, defaultdict
from itertools import count
from random import Random

from llguidance import LLMatcher

from warmfleet.worker.cache.exchange import ArrivingState
from warmfleet.worker.protocol import Choice, Request, Sampling, hash_blocks, root_hash

ROOT, BLOCK_SIZE, MAX_MODEL_LEN = root_hash("simulated device"), 4, 48
GRAMMAR = LLMatcher.grammar_from_regex("(ab|[c-h]+i)*")
SETTINGS = {
    "temperature": {"temperature": 0.8},
    "nucleus": {"temperature": 1.0, "top_p": 0.8, "top_k": 20, "min_p": 0.01},
    "penalties": {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    "bias": {"logit_bias": [(3, 4.0), (7, -2.0)], "min_tokens": 2, "stop_token_ids": [3]},
    "grammar": {"grammar": GRAMMAR},
    "no logprobs": {"logprobs": None},
    "greedy": {},
}
FEATURES = {"abort", "pause", "overlap", "preemption", "device hit", "host hit", *SETTINGS}
RESET_EVERY, MAX_STEPS = 80, 400


def _setting_of(request_id):
    return list(SETTINGS)[request_id % len(SETTINGS)]


class Answers:
    """All that was said of each request."""

    def __init__(self):
        self.outputs, self.prompt_scores = defaultdict(list), defaultdict(list)

    def take(self, progress):
        assert not progress.failures, progress.failures
        for scores in progress.prompt_scores:
            self.prompt_scores[scores.request_id] += scores.scores
        for output in progress.outputs:
            self.outputs[output.request_id, output.choice].append(output)


class Traffic:
    """The first engine gets most requests. `seen` counts the features that were reached."""

    def __init__(self, gpu, engines, vocab_size, seed):
        self.requests, self.aborted, self.answers, self.seen = [], set(), Answers(), Counter()
        self._gpu, self._engines, self._vocab_size = gpu, engines, vocab_size
        self._random, self._clock = Random(seed), count()
        self._beginnings = [self._text(9, 26) for _ in range(4)]
        self._parcels = {engine: list(engine.parcels) for engine in engines}  # The free ones
        self._errands = []  # Generators, each of which goes a little further at every step

    def run(self, num_steps):
        """Take that many steps, or more until every feature has been reached, and then drain."""
        random, main = self._random, self._engines[0]
        errands = {self._abort: 0.06, self._pause: 0.06, self._squeeze: 0.06, self._share: 0.2}
        for step in range(1, num_steps + MAX_STEPS):
            while len(main.groups) < 4 or (len(main.groups) < 6 and random.random() < 0.3):
                self._submit(main, self._prompt())
            self._errands += [it() for it, chance in errands.items() if random.random() < chance]
            if step % RESET_EVERY == RESET_EVERY // 8:
                main.reset_cache()
            self._step()
            if step >= num_steps and not self._unseen():
                break
        assert not self._unseen(), f"the traffic never reached {self._unseen()}"
        for _ in range(MAX_STEPS):
            if not self._errands and not any(engine.busy for engine in self._engines):
                return
            self._step()
        raise AssertionError("the engines never finished")

    def _unseen(self):
        wanted = FEATURES | {"scores", "choices"}
        if len(self._engines) > 1:
            wanted |= {"pulled states" if self._engines[0].state_blocks else "pulled blocks"}
        return sorted(wanted - set(+self.seen))

    def _step(self):
        self._errands = [it for it in self._errands if next(it, "done") != "done"]
        for engine in filter(lambda engine: engine.busy, self._engines):
            self.seen["overlap"] += engine.has_step_in_flight
            progress = engine.step(next(self._clock))
            self.answers.take(progress)
            self.seen["preemption"] += sum(it.num_preemptions for it in progress.recomputed)
            self.seen["scores"] += len(progress.prompt_scores)
            for output in progress.outputs:
                self.seen[_setting_of(output.request_id)] += 1
                self.seen["choices"] += output.choice > 0
            for admitted in progress.admitted:
                self.seen.update(
                    f"{tier} hit" for tier in ("device", "host") if getattr(admitted, tier)
                )

    def _text(self, least, most):
        return self._random.choices(range(self._vocab_size), k=self._random.randint(least, most))

    def _prompt(self):
        """A known beginning with a new end, or else an earlier prompt or its next turn."""
        if self.requests and self._random.random() < 0.4:
            earlier = self._random.choice(self.requests)
            answer = [it.token for it in self.answers.outputs.get((earlier.id, 0), [])]
            turn = [*earlier.tokens, *answer, *self._text(1, 3)]
            return turn if len(turn) < MAX_MODEL_LEN - 10 else earlier.tokens
        return self._random.choice(self._beginnings) + self._text(0, 8)

    def _submit(self, engine, tokens, is_plain=False):
        random, number = self._random, len(self.requests)
        sampling = Sampling(random.randint(1, 10), seed=number, logprobs=random.choice([0, 2]))
        sampling = sampling._replace(**SETTINGS[_setting_of(number)])
        request = Request(number, ROOT, tokens, hash_blocks(ROOT, tokens, BLOCK_SIZE), sampling)
        if not is_plain:
            request = request._replace(
                choices=[Choice(it) for it in range(3 if number % 5 == 4 else 1)],
                prompt_logprobs=1 if number % 4 == 1 else None,
                marks=[len(it) for it in self._beginnings if it == tokens[: len(it)]],
            )
        self.requests.append(request)
        engine.submit(request)
        return request

    def _open_request(self):
        return self._random.choice([*self._engines[0].groups] or [0])

    def _abort(self):
        self.aborted.add(number := self._open_request())
        self._engines[0].abort(number)
        self.seen["abort"] += 1
        yield

    def _pause(self):
        self._engines[0].pause(number := self._open_request(), True)
        self.seen["pause"] += 1
        yield from [None] * self._random.randint(1, 6)
        self._engines[0].pause(number, False)

    def _squeeze(self):
        """Withhold all spare blocks for a few steps, or until a growing sequence is preempted."""
        engine, num_blocks, before = self._engines[0], 0, self.seen["preemption"]
        for _ in range(2 * BLOCK_SIZE):
            num_blocks += engine.pool.num_available
            engine.pool.reserve(engine.pool.num_available)
            yield
            if self.seen["preemption"] > before:
                break
        engine.pool.reserve(-num_blocks)
        engine.scheduler.door.stalled = None

    def _share(self):
        """Pull a prompt that one engine has seen to the other, and go on from it there."""
        if len(self._engines) == 1 or not all(self._parcels.values()):
            return
        tokens = self._random.choice(self.requests).tokens
        prefix = ROOT, tokens, hash_blocks(ROOT, tokens, BLOCK_SIZE)
        target, source = ends = sorted(self._engines, key=lambda it: it.cached_blocks(*prefix))
        into, out_of = parcels = [self._parcels[engine].pop() for engine in ends]
        yield from self._pull(source, target, tokens, (out_of, into))
        for engine, parcel in zip(ends, parcels, strict=True):
            self._parcels[engine].append(parcel)
        if len(tokens) < MAX_MODEL_LEN - 10:
            self._submit(target, [*tokens, 5], is_plain=True)

    def _pull(self, source, target, tokens, parcels):
        """As a worker's server does it: any state first, then the KV, a parcel at a time."""
        state, size = ArrivingState(), min(parcel.max_blocks for parcel in parcels)
        if source.state_blocks:
            tokens = tokens[: source.resumable_tokens(ROOT, tokens)]
        prefix = ROOT, tokens, hash_blocks(ROOT, tokens, BLOCK_SIZE)

        def move(first, export, store):
            while found := self._at_once(export, first, size, parcels[0])[0]:
                yield
                parcels[1].fill(found, parcels[0].take(found))
                if not self._at_once(store, range(first, first + found)):
                    return False
                self.seen["pulled blocks"] += found
                first += found
            return True

        def store_state(part):
            return target.import_state_part(state, part, parcels[1])

        def store_kv(part):
            return target.import_blocks(*prefix, part.start, len(part), parcels[1], None)

        first = target.cached_blocks(*prefix)
        if source.state_blocks and tokens:
            yield from move(0, lambda *part: source.export_state(ROOT, tokens, *part), store_state)
        is_whole = 0 < state.num_blocks == len(source._exchange.state_places(ROOT, tokens))
        yield from move(first, lambda *part: source.export_blocks(*prefix, *part), store_kv)
        if is_whole and self._at_once(target.import_state, *prefix, state, None):
            self.seen["pulled states"] += 1
        target.cache.discard(state.root)

    def _at_once(self, call, *arguments):
        """A pull's calls run on the engine's thread, so they may not even wait for an event."""
        before = len(self._gpu.event_waits)
        result = call(*arguments)
        assert self._gpu.event_waits[before:] == []
        return result


class DraftedTraffic(Traffic):
    """Each request comes twice, and the second drafts from a spoiled copy of the first's answer."""

    def run(self, num_steps):
        [engine], by_setting = self._engines, defaultdict(list)
        for names in (["penalties", "temperature"], ["grammar", "nucleus"]):
            samplings = [Sampling(12, logprobs=1, **SETTINGS[name]) for name in names]
            firsts = [self._send(self._text(5, 7), sampling) for sampling in samplings]
            self._drain()
            engine.reset_cache()
            for first in firsts:
                answer = [it.token for it in self.answers.outputs[first.id, 0]]
                answer[8] = (answer[8] + 1) % self._vocab_size
                engine.scheduler.drafts.answers.add(ROOT, [*first.tokens, *answer])
            again = {
                self._send(it.tokens, it.sampling).id: n
                for it, n in zip(firsts, names, strict=True)
            }
            for drafted in self._drain():
                by_setting[again[drafted.request_id]].append(drafted)
        assert len(by_setting) == 4, "a setting was never drafted"
        assert all(any(it.num_accepted for it in each) for each in by_setting.values())
        assert any(it.num_accepted < it.num_tokens for each in by_setting.values() for it in each)

    def _send(self, tokens, sampling):
        hashes = hash_blocks(ROOT, tokens, BLOCK_SIZE)
        self.requests.append(Request(len(self.requests), ROOT, tokens, hashes, sampling))
        self._engines[0].submit(self.requests[-1])
        return self.requests[-1]

    def _drain(self):
        drafts = []
        while self._engines[0].busy:
            self.answers.take(progress := self._engines[0].step(next(self._clock)))
            drafts += progress.drafts
        return drafts
