"""What a step's results do to its sequences: tokens become outputs, and ended sequences leave."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import isnan

from warmfleet.worker.protocol import (
    NOT_FINITE,
    DetailedProgress,
    Drafted,
    Failure,
    FinishReason,
    Output,
    Progress,
    PromptScores,
)
from warmfleet.worker.scheduling.scheduler import Schedule, Scheduler
from warmfleet.worker.scheduling.sequence import Seq, SeqGroup
from warmfleet.worker.step import LATE, Drawn, Runner, Span, StepResult


class Lander:
    """Gathers an engine's progress, and removes each request from `groups` once it is over."""

    def __init__(self, scheduler: Scheduler, runner: Runner, groups: dict[int, SeqGroup]) -> None:
        self._scheduler, self._runner, self._groups = scheduler, runner, groups
        self.progress = _no_progress()

    def take_progress(self) -> Progress:
        progress, self.progress = self.progress, _no_progress()
        return progress

    def abort(self, request_id: int, choice: int | None = None) -> None:
        if group := self._groups.get(request_id):
            for seq in reversed(list(group.seqs.values())):
                if choice in (None, seq.choice) and seq.state != "done":
                    self._end(seq)

    def land(self, schedule: Schedule, result: StepResult) -> None:
        """Advance the sequences of the oldest step in flight."""
        for (seq, scoring), scores in zip(schedule.scorings, result.scores, strict=True):
            if all(other.state == "done" for other in seq.group.seqs.values()):
                continue
            if any(isnan(score.logprob) for score in scores):
                self._fail(seq.group, NOT_FINITE)
            else:
                news = PromptScores(seq.group.id, scoring.start, scores)
                self.progress.prompt_scores.append(news)
        drawn = iter(result.drawn)
        if schedule.num_drafted:
            for seq, span in zip(schedule.decodes, schedule.spans, strict=True):
                self._land_draft(seq, span.draft, list(islice(drawn, len(span.draft) + 1)))
            return
        self._land_decodes(schedule.decodes, drawn)
        for seq, span in zip(
            schedule.prefills, schedule.spans[len(schedule.decodes) :], strict=True
        ):
            self._land_prefill(seq, span, drawn)

    def _land_draft(self, seq: Seq, draft: Sequence[int], drawn: list[Drawn]) -> None:
        """Keep drafted tokens while they equal the draws. Each then lands as a decode would."""
        num_accepted = 0
        if draft and self._scheduler.drafts:
            if seq.state != "done":
                num_accepted = _count_accepted(draft, drawn)
                self.progress.checked.append(Drafted(seq.group.id, len(draft), num_accepted))
            self._scheduler.drafts.rewind(seq, len(draft) - num_accepted)
        self._land_decodes([seq] * (1 + num_accepted), iter(drawn))

    def _land_decodes(self, seqs: list[Seq], drawn: Iterator[Drawn]) -> None:
        size, outputs = self._scheduler.config.block_size, self.progress.outputs
        for seq, draw in zip(seqs, drawn, strict=False):
            seq.num_computed = stop = seq.num_computed + 1
            if seq.state == "done":
                self._retire(seq)
                continue
            if stop % size == 0:
                self._scheduler.publish(seq)
            group, token = seq.group, draw.token
            if stop < seq.max_computed and token not in group.stop_tokens and draw.error is None:
                # The same as `_accept`, without the checks that cannot apply here.
                seq.tokens.generated.append(token)
                outputs.append(
                    tuple.__new__(Output, (group.id, seq.choice, token, None, draw.score))
                )
            else:
                self._accept(seq, draw)

    def _land_prefill(self, seq: Seq, span: Span, drawn: Iterator[Drawn]) -> None:
        """Record a chunk of a prompt. The last chunk also gives each choice its first token."""
        seq.num_computed = span.stop
        if seq.state != "done":
            self._scheduler.prefilled(seq)
        if span.stop == seq.prefill_stop:
            tokens = {draw.choice: next(drawn) for draw in span.draws}
            attached, seq.attached = seq.attached, []
            for other in (seq, *attached):
                if other.state != "done" and other.choice in tokens:
                    self._accept(other, tokens[other.choice])
                elif other.state != "done" and not other.draws:
                    request_id = seq.group.id
                    self.progress.outputs.append(Output(request_id, other.choice, None, "length"))
                    self._end(other)
                # This choice queues now, and will hit the prompt just computed.
                if other.state == "attached":
                    other.num_seen = seq.tokens.num_prompt
                    self._scheduler.enqueue(other)
        if seq.state == "done":
            self._retire(seq)

    def _accept(self, seq: Seq, drawn: Drawn) -> None:
        token, score, error = drawn
        group, tokens = seq.group, seq.tokens
        if error == LATE:  # The draw is void, so it is made again once its mask is ready.
            return self._scheduler.requeue(seq)
        if error is not None:
            return self._fail(group, error)
        tokens.generated.append(token)
        finish: FinishReason | None = None
        if token in group.stop_tokens:
            finish = "stop"
        elif tokens.num_prompt + len(tokens.generated) >= seq.max_length:
            finish = "length"
        self.progress.outputs.append(Output(group.id, seq.choice, token, finish, score))
        if finish:
            self._end(seq)

    def _fail(self, group: SeqGroup, message: str) -> None:
        group.has_nan = message == NOT_FINITE
        self.progress.failures.append(Failure(group.id, "invalid", message))
        self.abort(group.id)

    def _end(self, seq: Seq) -> None:
        self._scheduler.withdraw(seq)
        self._scheduler.tenancies.move(seq, "done")
        self._retire(seq)

    def _retire(self, seq: Seq) -> None:
        """Let go of a sequence that is done, once no step in flight writes to its blocks."""
        group = seq.group
        if seq.num_computed < seq.num_launched or group.seqs.pop(seq.choice, None) is None:
            return
        self._scheduler.release(seq)
        self._runner.release(seq.id)
        if group.has_nan:  # If the cause was a passing one, the cache must not make it last.
            self._scheduler.cache.forget(group.root, seq.tokens)
            if self._scheduler.disk:
                self._scheduler.disk.forget(seq)
        if heirs := [other for other in seq.attached if other.state != "done"]:
            heir, *heir.attached = heirs
            heir.num_seen = min(seq.num_seen, seq.tokens.num_prompt)
            self._scheduler.enqueue(heir)
        if not group.seqs:
            del self._groups[group.id]
            self._scheduler.retainer.end(group)
            self._scheduler.tenancies.leave(group)
            if not group.request.cache_prompt:
                self._scheduler.cache.discard(group.root)


def _no_progress() -> DetailedProgress:
    progress = DetailedProgress([], [], [], [], [])
    progress.checked = []
    return progress


def _count_accepted(draft: Sequence[int], drawn: Sequence[Drawn]) -> int:
    """If the draw after a drafted token is void, that token counts as the step's last draw."""
    for index, token in enumerate(draft):
        if drawn[index].error or drawn[index].token != token or drawn[index + 1].error == LATE:
            return index
    return len(draft)
