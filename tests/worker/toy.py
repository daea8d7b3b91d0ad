"""A toy model whose every KV entry depends on all that it reads, and a client for an engine.

With a state shape it also has recurrent layers, window layers or both. Each of their blocks holds
a value that follows from the KV entry of the same position, and one that does not ruins the output.
A NaN, in KV or in a state, spreads to all that is computed from it.
"""

from collections import defaultdict, deque
from itertools import count
from math import nan

from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import NOT_FINITE, Choice, Request, Sampling, Score, hash_blocks
from warmfleet.worker.step import LATE, STATELESS, Drawn, Place, StateShape, StepResult

ROOT = b"root"
BROKEN_GRAMMAR = "broken"  # Fails at the third token.
NAN = -1  # No hash has this value.
MODES = ("attention", "recurrent", "windowed")


def random_shape(random, mode):
    """A few of the recurrent models have a window too."""
    if mode == "attention":
        return STATELESS
    window = random.choice([2, 3, 5, 8, 11]), random.choice([1, 1, 2])
    if mode == "windowed":
        return StateShape(0, *window)
    return StateShape(random.choice([1, 2, 3]), *(window if random.random() < 0.15 else ()))


def entries_of(tokens):
    entries = []
    for token in tokens:
        entries.append(hash((token, *entries)))
    return entries


def draw_token(entry, sampling, choice, vocab_size):
    noise = (sampling.seed, choice) if sampling.temperature else ()
    return (hash((entry, *noise)) >> 8) % vocab_size


def score_token(entry, token):
    return Score(nan if entry == NAN else -float(hash((entry, token)) % 1_000_003))


def uncached_scores(tokens):
    return list(map(score_token, entries_of(tokens), tokens[1:]))


def uncached_output(request, choice, max_model_len, vocab_size):
    """Return the tokens and the finish reason of a run with no cache, no blocks and no company."""
    sampling, output = request.sampling, []
    entries = entries_of([*request.tokens, *choice.resumed])
    while len(entries) < min(len(request.tokens) + sampling.max_tokens, max_model_len):
        output.append(draw_token(entries[-1], sampling, choice.number, vocab_size))
        if output[-1] in sampling.stop_token_ids:
            return output, "stop"
        entries.append(hash((output[-1], *entries)))
    return output, "length"


def to_bytes(entries):
    return b"".join(entry.to_bytes(8, signed=True) for entry in entries)


def from_bytes(data):
    return [int.from_bytes(data[at : at + 8], signed=True) for at in range(0, len(data), 8)]


def recurrent_block(entry, index, size):
    return [NAN if entry == NAN else hash((entry, 0, index))] * size


def window_value(entry, index):
    return NAN if entry == NAN else hash((entry, 1, index))


def state_of(tokens, shape, size):
    """The blocks of the state that is saved after these tokens. The last of a kind may be short."""
    entries, stop = entries_of(tokens), len(tokens)
    blocks = [entries[stop - stop % size :]] if stop % size else []
    blocks += [recurrent_block(entries[-1], i, size) for i in range(shape.recurrent_blocks)]
    for start in range(shape.first_row(stop, size) * size, stop, size):
        row = entries[start : start + size]
        blocks += [[window_value(entry, i) for entry in row] for i in range(shape.row_blocks)]
    return blocks


class ToyHidden:
    """A block's copies share its list of hidden states, until one of them is written."""

    def __init__(self, block_size, max_blocks):
        self.block_size, self.max_blocks = block_size, max_blocks
        self.rows = {}  # By place

    @property
    def num_blocks(self):
        return len(set(map(id, self.rows.values())))

    def keep_only(self, places):
        self.rows = {place: rows for place, rows in self.rows.items() if place in places}

    def copy(self, source, target, hidden):
        if hidden and source in self.rows:
            self.rows[target] = self.rows[source]
        else:
            self.rows.pop(target, None)

    def write(self, block, offset, entry):
        self.rows[Place("device", block)] = [*self.read(("device", block))[:offset], entry]

    def read(self, place):
        return [*self.rows.get(place, ()), *[0] * self.block_size][: self.block_size]


class ToyRunner:
    def __init__(
        self,
        block_size,
        num_blocks,
        num_host_blocks=0,
        overlaps=False,
        vocab_size=1000,
        state_shape=STATELESS,
        max_hidden_blocks=None,
        copy_steps=None,  # How many later launches a copy to or from the host outlasts
        checks_drafts=False,
    ):
        self.state_shape = state_shape
        self.block_size, self.vocab_size = block_size, vocab_size
        self.num_blocks, self.num_host_blocks = num_blocks, num_host_blocks
        self.overlaps = overlaps
        sizes = {"device": num_blocks, "host": num_host_blocks}
        self.kv = {tier: [[0] * block_size for _ in range(n)] for tier, n in sizes.items()}
        self.hidden = ToyHidden(block_size, max_hidden_blocks)
        if max_hidden_blocks is not None:
            self.hidden_store = self.hidden
        self.copy_steps = copy_steps or 0
        if copy_steps is not None:
            self.is_copying = self._is_copying
        if checks_drafts:
            self.forced = lambda sequence_id: None if sequence_id in self.masking else ()
        self.last_moved = {}  # For each device block, the step that copied it to or from the host
        self.nan_after = None  # The KV of the token that is computed after this many is NaN.
        self.in_flight = deque()  # Each step's result, and which sequence writes to which block.
        self.steps = []
        self.compiling = set()  # Grammars that are not ready.
        self.masking = set()  # Sequences whose next mask is not ready.
        self.is_late = lambda: False  # Whether the draw after a drafted token is void
        self.sampling_state = set()
        self.on_launch = None
        self._last_drawn = {}

    def ready(self, sampling):
        return sampling.grammar not in self.compiling

    def unready(self):
        return self.masking

    def launch(self, step):
        assert len(self.in_flight) <= self.overlaps
        if self.on_launch:
            self.on_launch(step)
        assert not (self.in_flight and any(span.draft for span in self.steps[-1].spans))
        self.steps.append(step)
        busy = self.in_flight[0][1] if self.in_flight else {}
        window_writers = set()  # A window's rows may be let go early: the runner keeps the order.
        for source, target, hidden in step.copies:
            assert target.tier == "host" or target.block_id not in busy
            self._copy_block(source, target, hidden)
            if source.tier != target.tier:
                moved = source if source.tier == "device" else target
                self.last_moved[moved.block_id] = len(self.steps)
        writers, drawn, results = {}, {}, []
        for span in step.spans:
            size = self.block_size
            for block in set(self._window_slots(span, span.start, span.stop).values()):
                assert block not in window_writers, "two sequences write to one window"
                window_writers.add(block)
            for block in [
                *span.block_ids[span.start // size : (span.stop - 1) // size + 1],
                *span.state_ids[: self.state_shape.recurrent_blocks],
                *(block for save in span.saves for block in save.block_ids),
            ]:
                assert block not in writers, "two sequences write to one block"
                assert busy.get(block, span.sequence_id) == span.sequence_id
                writers[block] = span.sequence_id
            entries = self._compute(span)
            first = span.stop - len(span.draft)
            for draw in span.draws:
                drawn[draw.sequence_id] = self._draw(draw, first, entries[first - 1])
                results.append(drawn[draw.sequence_id])
                for position in range(first + 1, span.stop + 1):
                    later = self._draw(draw, position, entries[position - 1])
                    results.append(Drawn(0, error=LATE) if self.is_late() else later)
        self._last_drawn = drawn
        scores = [self._score(scoring) for scoring in step.scorings]
        self.in_flight.append((StepResult(results, scores), writers))

    def collect(self):
        return self.in_flight.popleft()[0]

    def release(self, sequence_id):
        self.sampling_state.discard(sequence_id)

    def read_blocks(self, places):
        return b"".join(to_bytes(self.kv[tier][block]) for tier, block in places)

    def write_blocks(self, block_ids, data):
        if len(data) != 8 * self.block_size * len(block_ids):
            raise ValueError("wrong size")
        entries = iter(from_bytes(data))
        for block in block_ids:
            self.kv["device"][block] = [next(entries) for _ in range(self.block_size)]
            self.hidden.rows.pop(("device", block), None)

    def _copy_block(self, source, target, hidden):
        self.kv[target.tier][target.block_id] = self.kv[source.tier][source.block_id][:]
        self.hidden.copy(source, target, hidden)

    def _is_copying(self, block_ids):
        newest = max((self.last_moved.get(block, -1) for block in block_ids), default=-1)
        return newest >= 0 and len(self.steps) < newest + self.copy_steps

    def _compute(self, span):
        tokens = list(span.tokens[span.start : span.stop])
        if len(span.tokens) < span.stop - len(span.draft):
            tokens.append(self._last_drawn[span.sequence_id].token)
        tokens += span.draft
        kv = self.kv["device"]
        entries = [entry for block in span.block_ids for entry in kv[block]][: span.start]
        if span.start:
            found, wanted = self._read_state(span, entries)
            if NAN in found or NAN in entries:
                entries[-1] = NAN
            elif found != wanted:
                entries[-1] += 1
        for position, token in zip(range(span.start, span.stop), tokens, strict=True):
            is_nan = entries[-1:] == [NAN] or self.nan_after == 0
            if self.nan_after is not None:
                self.nan_after -= 1
            entries.append(NAN if is_nan else hash((token, *entries)))
            block, offset = span.block_ids[position // self.block_size], position % self.block_size
            kv[block][offset] = entries[-1]
            if span.keep_hidden:
                self.hidden.write(block, offset, entries[-1])
        self._write_state(span, entries)
        return entries

    def _window_slots(self, span, start, stop):
        """The block for each (position, index in its row)."""
        (num_recurrent, _, row_blocks), size = self.state_shape, self.block_size
        rows = span.state_ids[num_recurrent:]
        first = -(-span.stop // size) * row_blocks - len(rows)
        assert first <= start // size * row_blocks or start >= stop, "the window lacks a row"
        return {
            (position, index): rows[position // size * row_blocks + index - first]
            for position in range(start, stop)
            for index in range(row_blocks)
        }

    def _read_state(self, span, entries):
        """The values of the state that a span starts from, and those that its KV calls for."""
        shape, size, kv = self.state_shape, self.block_size, self.kv["device"]
        seen = self._window_slots(span, max(span.start - shape.window + 1, 0), span.start)
        found = [kv[block][position % size] for (position, _), block in seen.items()]
        wanted = [window_value(entries[position], index) for position, index in seen]
        for index, block in enumerate(span.state_ids[: shape.recurrent_blocks]):
            found += kv[block]
            wanted += recurrent_block(entries[-1], index, size)
        return found, wanted

    def _write_state(self, span, entries):
        shape, size, kv = self.state_shape, self.block_size, self.kv["device"]
        for (position, index), block in self._window_slots(span, span.start, span.stop).items():
            kv[block][position % size] = window_value(entries[position], index)
        assert [it.position for it in span.saves] == sorted({it.position for it in span.saves})
        for position, blocks in [
            *span.saves,
            (span.stop, span.state_ids[: shape.recurrent_blocks]),
        ]:
            assert span.start < position <= span.stop and len(blocks) == shape.recurrent_blocks
            for index, block in enumerate(blocks):
                kv[block] = recurrent_block(entries[position - 1], index, size)

    def _draw(self, draw, position, entry):
        assert self.ready(draw.sampling)
        assert draw.sequence_id not in self.masking, "a token was drawn without its mask"
        self.sampling_state.add(draw.sequence_id)
        if entry == NAN:
            return Drawn(0, error=NOT_FINITE)
        if draw.sampling.grammar == BROKEN_GRAMMAR and position - draw.num_prompt_tokens >= 2:
            return Drawn(0, error="The grammar failed.")
        return Drawn(draw_token(entry, draw.sampling, draw.choice, self.vocab_size))

    def _score(self, scoring):
        states = [it for block in scoring.block_ids for it in self.hidden.read(("device", block))]
        positions = range(scoring.start, scoring.stop)
        return [score_token(states[at - 1], scoring.tokens[at]) for at in positions]


class Answer:
    """All that a client has heard of one request."""

    def __init__(self, request):
        self.request = request
        self.admitted = self.failure = None
        self.tokens = defaultdict(list)  # By choice.
        self.finishes = {}
        self.scores = []
        self.recomputed = 0
        self.drafts = []

    @property
    def cached(self):
        return self.admitted.cached

    @property
    def done(self):
        return self.failure is not None or len(self.finishes) == len(self.request.choices)


class Client:
    """Drives an engine on the toy model, and holds it to the order that the protocol promises."""

    def __init__(self, num_blocks=256, num_host_blocks=0, overlaps=False, **config):
        vocab_size, codec = config.pop("vocab_size", 1000), config.pop("codec", None)
        shape = config.pop("state_shape", STATELESS)
        options = {name: config.pop(name, None) for name in ("max_hidden_blocks", "copy_steps")}
        options["checks_drafts"] = "draft_tokens" in config
        self.config = SchedulerConfig(**config)
        sizes = self.config.block_size, num_blocks, num_host_blocks
        self.runner = ToyRunner(*sizes, overlaps, vocab_size, shape, **options)
        self.engine = Engine(self.config, self.runner, codec=codec)
        self.answers = {}
        self.now_s = 0.0
        self.ids = count()

    def hashes(self, root, tokens):
        return hash_blocks(root, tokens, self.config.block_size)

    def submit(self, tokens, max_tokens=1, *, root=ROOT, n=1, sampling=None, **fields):
        tokens = list(tokens)
        fields.setdefault("id", next(self.ids))
        fields.setdefault("choices", [Choice(number) for number in range(n)])
        sampling = Sampling(max_tokens, **(sampling or {}))
        hashes = self.hashes(root, tokens)
        return self.send(
            Request(root=root, tokens=tokens, hashes=hashes, sampling=sampling, **fields)
        )

    def send(self, request):
        self.answers[request.id] = Answer(request)
        self.engine.submit(request)
        return self.answers[request.id]

    def step(self):
        self.now_s += 0.01
        progress = self.engine.step(self.now_s)
        for admitted in progress.admitted:
            answer = self.answers[admitted.request_id]
            assert answer.admitted is None, "a prompt is counted once"
            assert min(admitted[1:]) >= 0 and admitted.cached < len(answer.request.tokens)
            assert admitted.cached + admitted.stateless < len(answer.request.tokens)
            answer.admitted = admitted
        for request_id, num_tokens, _ in progress.recomputed:
            self._admitted(request_id).recomputed += num_tokens
        for request_id, start, scores in progress.prompt_scores:
            answer = self._admitted(request_id)
            assert start == len(answer.scores) + 1 and not answer.tokens
            answer.scores += scores
        for request_id, choice, token, finish, _ in progress.outputs:
            answer = self._admitted(request_id)
            assert choice not in answer.finishes
            answer.tokens[choice] += [] if token is None else [token]
            if finish:
                answer.finishes[choice] = finish
        for drafted in progress.drafts:
            assert 0 <= drafted.num_accepted <= drafted.num_tokens <= self.config.draft_tokens
            self._admitted(drafted.request_id).drafts.append(drafted)
        for failure in progress.failures:
            assert not self.answers[failure.request_id].done
            self.answers[failure.request_id].failure = failure
        return progress

    def drain(self, max_steps=5000):
        for _ in range(max_steps):
            if not self.engine.busy:
                return
            self.step()
        raise AssertionError("the work never finished")

    def serve(self, *args, **kwargs):
        answer = self.submit(*args, **kwargs)
        self.drain()
        self.check(answer)
        return answer

    def fill(self):
        """Put KV that nobody will ask for in every free block."""
        count = len(self.engine.pool.free)
        tokens, data = (
            [0] * count * self.config.block_size,
            bytes(8 * count * self.config.block_size),
        )
        self.engine.import_blocks(
            b"junk", tokens, self.hashes(b"junk", tokens), 0, count, data, None
        )

    def check(self, answer):
        """Require a whole answer, equal to that of an uncached run."""
        request = answer.request
        for choice in request.choices:
            got = answer.tokens[choice.number], answer.finishes[choice.number]
            assert got == self.expected(request, choice)
        wanted = [] if request.prompt_logprobs is None else uncached_scores(request.tokens)
        assert answer.scores == wanted

    def expected(self, request, choice):
        max_model_len = self.engine.capacity.max_model_len
        return uncached_output(request, choice, max_model_len, self.runner.vocab_size)

    @property
    def num_computed(self):
        return sum(span.stop - span.start for step in self.runner.steps for span in step.spans)

    def _admitted(self, request_id):
        assert self.answers[request_id].admitted is not None
        return self.answers[request_id]
