"""Seeded traffic against the real engine and the toy model, checked after every step."""

from collections import Counter
from random import Random

from tests.worker import invariants
from tests.worker.drafted import DraftWatch
from tests.worker.invariants import common_length, live_nodes, matches, snapshot, spell
from tests.worker.retained import check_retention
from tests.worker.toy import (
    BROKEN_GRAMMAR,
    Client,
    entries_of,
    from_bytes,
    random_shape,
    state_of,
    to_bytes,
    uncached_scores,
)
from tests.worker.toy_disk import ToyDisk
from warmfleet.worker.cache.codec import Codec
from warmfleet.worker.protocol import NOT_FINITE, Choice

VOCAB_SIZE = 5  # So that unrelated sequences often start alike.
ROOTS = [b"a", b"a", b"a", b"b"]


class CollidingCodec(Codec):
    def hash(self, parent, key):
        return super().hash(parent, key) % 3


class Simulation(Client):
    def __init__(self, seed, mode="attention"):
        self.random = random = Random(seed)
        self.shape = shape = random_shape(random, mode)
        self.has_states = mode != "attention"
        for_states = 2 * (shape.recurrent_blocks + shape.row_blocks) + self.has_states
        self.collides = random.random() < 0.3
        super().__init__(
            num_blocks=random.choice([4, 6, 8, 12, 16, 64]) * (1 + 2 * self.has_states)
            + for_states,
            num_host_blocks=random.choice([0, 0, 1, 5, 16, 16, 48]) * (1 + 2 * self.has_states),
            state_shape=shape,
            overlaps=random.random() < 0.6,
            copy_steps=random.choice([None, 1, 3]),
            max_hidden_blocks=random.choice([None, 1, 6, 16]),
            vocab_size=VOCAB_SIZE,
            codec=CollidingCodec() if self.collides else None,
            block_size=random.choice([1, 2, 3, 4, 4, 8]),
            max_model_len=random.choice([20, 40]),
            max_batch_tokens=random.choice([2, 5, 16, 64]),
            max_running=random.choice([1, 3, 8, 8]),
            max_waiting=8,
            admission=random.choice(["reserve", "optimistic", "optimistic"]),
            eviction=random.choice(["conversation", "lru"]),
            growth_tokens=random.choice([0, 0, 4]),
            fairness=random.random() < 0.85,
            draft_tokens=random.choice([0, 1, 4, 15]),
        )
        num_tenants = random.choice([1, 2, 2, 3, 8])
        self.weights = {f"t{it}": random.choice([0.1, 1, 1, 3]) for it in range(num_tenants)}
        if self.config.eviction == "conversation" and random.random() < 0.7:
            # A seed is too short for the policy to learn much. Any opinion at all must be safe.
            policy = self.engine.scheduler.policy
            policy.classify = lambda *args: random.randint(1, 4)
            policy.worth = lambda *args: random.random()
        self.runner.on_launch = self._check_step
        self._watch_allocations()
        self._watch_claims()
        self._drafts = DraftWatch(self)
        self._has_nan = random.random() < 0.25
        self._ruined = []  # The requests that NaN has failed.
        self._longest_scored = 0  # In blocks
        self.seen = Counter()  # What has happened, to show that the seeds reach it all.
        self._texts = [[]]
        self._open = {}  # Request id -> the choices that are neither finished nor aborted.
        self._expected = {}
        self._index = set()
        self._owed = []  # What must still be cached, as long as memory has never run out.
        self._floors = {}
        self._ever_full = False
        self._num_resets = 0
        self._starts = {}  # Where the model first went to work on each request.
        self._reached = Counter()  # By request for its prompt, and by (request, choice).
        self._recomputed = Counter()
        self._pulled = Counter()
        self._arrives = Counter()  # By device block, the step by which its restore has ended.
        self._started = set()  # The leases that have had a span.
        self._extras = extras = Random(f"extras {seed}")
        self.disk = None
        if seed % 5 in (1, 3):
            limits = {
                "max_bytes": extras.choice([10_000, 40_000, 1 << 20]),
                "min_prefix_tokens": extras.choice([1, 6]),
                "min_run_tokens": extras.choice([1, 1, 4]),
                "max_run_bytes": extras.choice([64, 1 << 20]),
            }
            self.disk = ToyDisk(self.engine, limits, extras)
            self.disk.planner.prefill_tokens_per_s = extras.choice([0, 20])

    def hashes(self, root, tokens):
        hashes = super().hashes(root, tokens)
        return [value % 3 for value in hashes] if self.collides else hashes

    def _watch_allocations(self):
        """Memory has run out when a block is evicted, or when a spare state may not fit."""
        pool = self.engine.pool
        allocate, next_free = pool.allocate, pool.next_free

        def note(count):
            left = len(pool.free) - pool.num_reserved - count
            self._ever_full |= count and left <= self.shape.recurrent_blocks

        def watched_one():
            note(1)
            return allocate()

        def watched(count):
            note(count)
            return next_free(count)

        pool.allocate, pool.next_free = watched_one, watched
        self._watch_evictor()
        if drafts := self.engine.scheduler.drafts:
            rewind = drafts.rewind

            def watched_rewind(seq, num_rejected):
                rewind(seq, num_rejected)
                self._reached[seq.group.id, seq.choice] = seq.num_launched

            drafts.rewind = watched_rewind

    def _watch_evictor(self):
        """Writing ahead starts when memory is about to run out. A reset makes a new evictor."""
        evictor = self.engine.pool.evictor
        write_ahead = evictor.write_ahead

        def watched(*args):
            self._ever_full = True
            write_ahead(*args)

        evictor.write_ahead = watched

    def _watch_claims(self):
        """A hit is on the host if and only if something is copied from there."""
        door, pool = self.engine.scheduler.door, self.engine.pool
        claim = door.claim

        def watched(schedule, seq, match):
            num_copies, num_admitted = len(pool.copies), len(schedule.admitted)
            self.seen.update(caught_leaving=any(n in pool.evictor.leaving for n in match.path))
            claim(schedule, seq, match)
            restores = any(copy.source.tier == "host" for copy in pool.copies[num_copies:])
            for hit in schedule.admitted[num_admitted:]:
                is_plain = not (hit.peer or seq.tokens.generated)
                assert bool(hit.host) == restores or not is_plain, "the source is not true"
            if seq.keeps_hidden:
                self._longest_scored = max(self._longest_scored, door.num_blocks(seq))

        door.claim = watched

    def run(self, num_steps=80):
        actions = [self._arrive, self._abort, self._pause, self._pull, self._ask, self._reset, None]
        for _ in range(num_steps):
            for action in self.random.choices(actions, [20, 3, 4, 2, 3, 0.5, 90], k=2):
                if action:
                    action()
            if self.random.random() < 0.2:
                self.runner.compiling.clear()
            self._delay_masks()
            if self._extras.random() < 0.05:
                self._give_up()
            if self.disk and self.disk.is_idle and self._extras.random() < 0.05:
                self.disk.restart()
            if self._has_nan and self.random.random() < 0.05:
                self.runner.nan_after = self.random.randrange(12)
            self.step()
        invariants.check_contents(self.engine)
        self.runner.compiling.clear()
        self.runner.masking.clear()
        for request_id in self._open:
            self.engine.pause(request_id, False)
        self.drain()
        self._retry()
        self._check_end()
        return self.seen

    def drain(self):
        super().drain()
        while self.disk and not self.disk.is_idle:
            self.step()
            super().drain()

    def step(self):
        if self.disk:
            self.disk.work()
            self.disk.check()
        progress = super().step()
        invariants.check_blocks(self.engine)
        check_retention(self.engine)
        invariants.check_leaving(self.engine)
        self._check_hidden()
        self._check_index()
        for failure in progress.failures:  # NaN may have cost this step's admissions their hit.
            self._check_failure(failure)
        for admitted in progress.admitted:
            self._check_hit(admitted)
        for output in progress.outputs:
            self._check_output(output)
        self._drafts.check(progress)
        return progress

    def _delay_masks(self):
        """A mask may take several steps, and outlast its sequence's preemption."""
        random, runner = self.random, self.runner
        runner.masking = {it for it in sorted(runner.masking) if random.random() < 0.5}
        if random.random() < 0.1 and (running := list(self.engine.scheduler.running)):
            runner.masking.add(random.choice(running).id)

    def _retry(self):
        """NaN may have been left where others held it. If so, one failure is enough to clear it."""
        for request in self._ruined[-3:]:
            self.runner.nan_after = -1
            for _ in range(2):
                again = request._replace(id=next(self.ids), choices=request.choices[:1])
                answer = self.send(again)
                self._expect(again)
                self.drain()
                if not answer.failure or answer.failure.message != NOT_FINITE:
                    break
            else:
                raise AssertionError("a retry did not heal")

    def _prompt(self):
        random = self.random
        text = random.choice(self._texts[-6:])
        head = text if random.random() < 0.5 else text[: random.randint(0, len(text))]
        tail = random.choices(range(VOCAB_SIZE), k=random.choice([0, 0, 1, 3, 9]))
        limit = self.engine.capacity.max_model_len
        return (head + tail)[: random.choice([limit // 2, limit - 1, limit - 1, limit + 1])] or [0]

    def _arrive(self, tokens=None, root=None):
        random = self.random
        tokens, root = tokens or self._prompt(), root or random.choice(ROOTS)
        max_tokens = random.choice([0, 1, 2, 5, 12, 30])
        sampling = {
            "temperature": random.choice([0, 1]),
            "seed": random.randrange(2),
            "stop_token_ids": random.choice([(), (), (0,)]),
        }
        if random.random() < 0.06:
            sampling["grammar"] = random.choice([BROKEN_GRAMMAR, f"slow {len(self.answers)}"])
            self.runner.compiling |= {sampling["grammar"]} - {BROKEN_GRAMMAR}
        choices = [
            Choice(number, self._resumed(max_tokens))
            for number in random.sample(range(4), random.choice([1, 1, 1, 2, 4]))
        ]
        tenant = random.choice(list(self.weights))
        request = self.submit(
            tokens,
            max_tokens,
            root=root,
            sampling=sampling,
            choices=choices,
            prompt_logprobs=1 if random.random() < 0.25 else None,
            priority=random.choice([0, 0, 0, -1, 5]),
            cache_prompt=random.random() < 0.9,
            retain_s=random.choice([0, 0, 0, 0.1, 100]),
            retain_tokens=random.choice([None, 0, 5]),
            marks=self._marks(tokens),
            tenant=tenant,
            weight=self.weights[tenant],
            displaced=random.random() < 0.03,
        ).request
        self._texts.append(tokens)
        self._expect(request)

    def _expect(self, request):
        tokens, root = request.tokens, request.root
        self._open[request.id] = {choice.number for choice in request.choices}
        for choice in request.choices:
            self._expected[request.id, choice.number] = self.expected(request, choice)
        owed = (
            self._resumable(tokens, text)
            for text_root, text, scored in self._owed
            if text_root == root and (scored or request.prompt_logprobs is None)
        )
        self._floors[request.id] = max(owed, default=0), self._num_resets

    def _marks(self, tokens):
        if not self.has_states or self.random.random() < 0.4:
            return ()
        return [self.random.randint(0, len(tokens) + 1) for _ in range(self.random.randint(1, 3))]

    def _resumable(self, tokens, text):
        """What a prompt can hit of a text that is cached, and that ends in a state if any does."""
        common = common_length(tokens[:-1], text)
        return 0 if self.has_states and common < len(text) else common

    def _resumed(self, max_tokens):
        size = self.random.randint(0, min(max_tokens, 5)) if self.random.random() < 0.1 else 0
        return self.random.choices(range(VOCAB_SIZE), k=size)

    def _any_request(self):
        return self.random.choice([*self.engine.groups, -1])

    def _abort(self):
        request_id, choice = self._any_request(), self.random.choice([None, None, 0, 1, 2, 3])
        self.engine.abort(request_id, choice)
        self._open.get(request_id, set()).difference_update(
            range(4) if choice is None else [choice]
        )

    def _pause(self):
        self.engine.pause(self._any_request(), self.random.random() < 0.6)

    def _reset(self):
        self.engine.reset_cache()
        if self.disk:
            self.disk.reset()
        self._watch_evictor()
        assert not live_nodes(self.engine)
        self._owed.clear()
        self._drafts.note_reset()
        self._num_resets += 1

    def _give_up(self):
        """An imaginary peer has pulled the end of a text."""
        tokens = self._extras.choice(self._texts)
        hashes = self.hashes(ROOTS[0], tokens)
        self.engine.give_up(ROOTS[0], tokens, hashes, self._extras.randint(0, len(hashes)))

    def _pull(self):
        """Take blocks from an imaginary peer, for the next request, which may not want them."""
        tokens, root, size = self._prompt(), self.random.choice(ROOTS), self.config.block_size
        hashes = self.hashes(root, tokens)
        if self.has_states:
            self._pull_with_state(root, tokens, hashes)
        elif hashes:
            first = self.random.choice([0, self.random.randrange(len(hashes))])
            data = to_bytes(entries_of(tokens)[first * size : len(hashes) * size])
            request_id = len(self.answers)
            taken = self.engine.import_blocks(
                root, tokens, hashes, first, len(hashes) - first, data, request_id
            )
            self._pulled[request_id] += taken * size
        self._texts.append(tokens)
        if self.random.random() < 0.7:
            self._arrive([*tokens, self.random.randrange(VOCAB_SIZE)], root)
        else:
            self._arrive()

    def _pull_with_state(self, root, tokens, hashes):
        """Some states never come, and some come for KV that has gone meanwhile."""
        engine, size, request_id = self.engine, self.config.block_size, len(self.answers)
        first = engine.cached_blocks(root, tokens, hashes)
        if hashes and self.random.random() < 0.9:
            data = to_bytes(entries_of(tokens)[: len(hashes) * size])
            engine.import_blocks(root, tokens, hashes, 0, len(hashes), data, request_id)
        blocks = state_of(tokens, self.shape, size)
        data = b"".join(to_bytes(block + [0] * (size - len(block))) for block in blocks)
        if self.random.random() < 0.8 and engine.import_state(
            root, tokens, hashes, data, request_id
        ):
            assert engine.resumable_tokens(root, tokens) == len(tokens)
            self._pulled[request_id] = max(self._pulled[request_id], len(tokens))
        else:
            engine.drop_stateless(root, tokens, first)

    def _ask(self):
        """A question has the answer that a search of every node gives, and changes nothing."""
        engine, size = self.engine, self.config.block_size
        tokens, root = self._prompt(), self.random.choice(ROOTS)
        hashes = self.hashes(root, tokens)
        num_blocks, data = engine.export_blocks(root, tokens, hashes, 0, 99)
        assert len(data) == 8 * size * num_blocks
        assert matches(from_bytes(data), entries_of(tokens)[: num_blocks * size], self._has_nan)
        if self.has_states:
            self._check_export(root, tokens[: engine.resumable_tokens(root, tokens)])
        before = snapshot(engine)
        held = [spell(engine, node) for node in live_nodes(engine)]
        best = max((common_length(tokens, text) for r, text in held if r == root), default=0)
        match = engine.cache.lookup(root, tokens)
        assert match.num_tokens + match.num_stateless == min(best, len(tokens) - 1)
        if self.has_states:
            saved = [spell(engine, node) for node in engine.pool.states]
            ends = [self._resumable(tokens, text) for r, text in saved if r == root]
            assert match.num_tokens == max(ends, default=0)
        assert engine.cached_blocks(root, tokens, hashes) == best // size == num_blocks
        for prefix in engine.hottest_prefixes(5):
            assert prefix in held and prefix[0] in ROOTS
        assert snapshot(engine) == before

    def _check_export(self, root, tokens):
        if tokens:
            size, wanted = (
                self.config.block_size,
                state_of(tokens, self.shape, self.config.block_size),
            )
            for index, block in enumerate(wanted):
                count, data = self.engine.export_state(root, tokens, index, 1)
                assert (count, len(data)) == (1, 8 * size)
                assert matches(from_bytes(data), block, self._has_nan)
            assert self.engine.export_state(root, tokens, len(wanted), 1) == (0, b"")

    def _check_step(self, step):
        """Both compute budgets are kept, and none of the first is left while work waits."""
        scheduler, budget = self.engine.scheduler, self.config.max_batch_tokens
        spent = sum(span.stop - span.start for span in step.spans)
        assert spent <= budget
        assert sum(scoring.stop - scoring.start for scoring in step.scorings) <= budget
        waits = any(seq.num_waits for seq in scheduler.prefilling)
        self._check_waits(step)
        planned = {span.sequence_id: span for span in step.spans}
        invariants.check_windows(self.engine, step)
        lacks_rows = self.engine.pool.num_available < self.shape.row_blocks
        if planned and spent < budget and not waits and not lacks_rows:
            is_alone = not scheduler.tenancies.are_several
            assert not (is_alone and scheduler.can_admit), "compute was left unspent"
            unfinished = [it for it in scheduler.prefilling if it.num_launched < it.prefill_stop]
            held = [it.group.lacks_scores or it.id in self.runner.masking for it in unfinished]
            # What one of those leaves of its grant cannot go to a span that is already planned.
            is_split = self.config.fairness and any(held)
            for seq, is_held in zip(unfinished, held, strict=True):
                assert is_held or (is_split and seq.id in planned), "compute was left unspent"
        for seq in scheduler.running:
            request, span = seq.group.request, planned.get(seq.id)
            streams = seq not in scheduler.prefilling and seq.num_launched < seq.max_computed
            streams &= seq.id not in self.runner.masking
            may_rest = scheduler.tenancies.are_several and 2 * len(scheduler.running) >= budget
            assert span or not streams or not planned or may_rest, "a stream was stalled"
            if span:
                reached = max(self._reached[request.id], self._reached[request.id, seq.choice])
                self._recomputed[request.id] += max(min(span.stop, reached) - span.start, 0)
            self._starts.setdefault(request.id, span.start if span else seq.num_launched)
            in_prompt = min(seq.num_launched, len(request.tokens))
            self._reached[request.id] = max(self._reached[request.id], in_prompt)
            launched = seq.num_launched - len(span.draft if span else ())
            own = max(self._reached[request.id, seq.choice], launched)
            self._reached[request.id, seq.choice] = own
        self.seen.update(
            waited=waits,
            overlapped=bool(self.runner.in_flight),
            forked=any(len(span.draws) > 1 for span in step.spans),
        )

    def _check_waits(self, step):
        """A prompt's first chunk joins others only once its restored blocks have arrived."""
        runner, size, now = self.runner, self.config.block_size, len(self.runner.steps)
        for source, target, _ in step.copies:
            if target.tier == "device":
                self._arrives[target.block_id] = (
                    now + max(runner.copy_steps, 1) if source.tier == "host" else 0
                )
        seqs = {seq.id: seq for seq in self.engine.scheduler.running}
        for index, span in enumerate(step.spans):
            lease = seqs[span.sequence_id].lease
            if index and runner.overlaps and lease not in self._started:
                blocks = span.block_ids[: -(-span.start // size)]
                assert all(self._arrives[block] <= now for block in blocks), "others had to wait"
            self._started.add(lease)

    def _check_hidden(self):
        invariants.check_hidden(self.engine)
        store = self.runner.hidden
        if store.max_blocks is not None:
            most = max(store.max_blocks, self._longest_scored + 1)
            assert store.num_blocks <= most, "too many hidden states are stored"

    def _check_index(self):
        stored, evicted = self.engine.take_events()
        assert self._index.isdisjoint(stored) and self._index.issuperset(evicted)
        self._index = self._index.union(stored).difference(evicted)
        tree = self.engine.pool.tree
        if stored or evicted:
            nodes = [node for node in live_nodes(self.engine) if tree.announced[node]]
            on_disk = self.disk.announced() if self.disk else set()
            assert self._index == {tree.hashes[node] for node in nodes} | on_disk

    def _check_hit(self, admitted):
        request = self.answers[admitted.request_id].request
        not_computed = min(self._starts.get(request.id, -1), len(request.tokens) - 1)
        assert admitted.cached == not_computed, "the hit is not true"
        read = self.disk.imported[request.id] if self.disk else 0
        assert admitted.disk <= min(read, admitted.peer), "the source is not true"
        assert admitted.peer - admitted.disk <= self._pulled[request.id]
        floor, num_resets = self._floors[request.id]
        if not request.cache_prompt:
            assert admitted.cached == 0
        elif not self._ever_full and num_resets == self._num_resets:
            assert admitted.cached >= floor, "a prefix was lost although there was room"
        self.seen.update(device=admitted.device, host=admitted.host, peer=admitted.peer)
        self.seen.update(stateless=admitted.stateless, disk=admitted.disk)

    def _check_output(self, output):
        answer = self.answers[output.request_id]
        request, tokens = answer.request, answer.tokens[output.choice]
        wanted, finish = self._expected[request.id, output.choice]
        assert tokens == wanted[: len(tokens)], "wrong output"
        if not output.finish:
            return
        assert (tokens, output.finish) == (wanted, finish)
        scored = request.prompt_logprobs is not None
        assert answer.scores == (uncached_scores(request.tokens) if scored else []), "wrong scores"
        self._open[request.id].discard(output.choice)
        resumed = next(c.resumed for c in request.choices if c.number == output.choice)
        text = [*request.tokens, *resumed, *tokens]
        self._texts.append(text)
        if request.cache_prompt and self._floors[request.id][1] == self._num_resets:
            # With overlap, a state may have taken in the stop token before that was known.
            if not (self.has_states and self.runner.overlaps and finish == "stop"):
                self._owed.append((request.root, text[:-1] if tokens else [], False))
            keeps_scores = scored and self.runner.hidden.max_blocks is None
            if not self.has_states or answer.cached < len(request.tokens) - 1:
                self._owed.append((request.root, request.tokens[:-1], keeps_scores))

    def _check_failure(self, failure):
        answer = self.answers[failure.request_id]
        if failure.message == NOT_FINITE:
            self._ruined.append(answer.request)
            self._owed.clear()  # As after a reset, since its prefix is forgotten.
            self._num_resets += 1
            self.seen.update(ruined=1)
        elif answer.request.sampling.grammar != BROKEN_GRAMMAR:
            assert answer.admitted is None
            resumed = max(len(choice.resumed) for choice in answer.request.choices)
            too_long = len(answer.request.tokens) + resumed >= self.engine.capacity.max_model_len
            assert too_long or failure.kind == "overloaded"
        self._open[failure.request_id].clear()

    def _check_end(self):
        engine = self.engine
        invariants.check_contents(engine)
        assert not any(self._open.values()), "a choice was never finished"
        assert not engine.groups and not self.runner.sampling_state and not self.runner.in_flight
        assert engine.load()[:5] == (0, 0, 0, 0, 0)
        assert all(spell(engine, node)[0] in ROOTS for node in live_nodes(engine))
        if self.disk:
            assert all(root in ROOTS for _, root, *_ in self.disk.files.values()), (
                "an opt-out is on disk"
            )
        if self.config.admission == "reserve" and not (
            self.config.fairness and len(self.weights) > 1
        ):
            assert engine.load().total_preemptions == 0
        for request_id, answer in self.answers.items():
            assert answer.recomputed == self._recomputed[request_id]
        self.seen.update(
            preempted=engine.load().total_preemptions,
            recomputed=sum(self._recomputed.values()),
            finished=sum(len(answer.finishes) for answer in self.answers.values()),
        )
