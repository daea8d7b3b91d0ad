"""Samples the next token of every sequence in a batch, each by its own settings."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from struct import pack
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.kernels.sampling import SamplingKernels, noise_keys
from warmfleet.worker.protocol import NOT_FINITE, Sampling
from warmfleet.worker.runner.transfer import download, upload
from warmfleet.worker.sampling.logprobs import PendingScores, score
from warmfleet.worker.sampling.penalties import Penalties, apply_penalties, penalizes
from warmfleet.worker.step import Draw, Drawn

if TYPE_CHECKING:
    from warmfleet.worker.sampling.grammars import Constraint, GrammarCache

# Temperatures are clamped to this and its inverse: beyond them no sample changes, and float32 would
# overflow.
MAX_TEMPERATURE = 1e10
# The logit of a stop token before `min_tokens`. It is finite, so that a grammar that allows nothing
# else can still end its text.
TOO_EARLY = -1e30


class Row(NamedTuple):
    """One draw, with its sequence's tokens. It needs them only if its sampling needs history."""

    draw: Draw
    position: int
    tokens: Sequence[int]
    newest: Sequence[int] = ()  # The token after `tokens`, if the engine has yet to collect it.

    def since(self, position: int) -> list[int]:
        return [*self.tokens[position : self.position], *self.newest]


class _Recipe(NamedTuple):
    """What a sequence's settings come to. Working it out for every token would slow a step."""

    sampling: Sampling
    settings: bytes  # Its row for `pick`
    is_plain: bool  # Whether `pick` is all that it needs


class PendingDraws(NamedTuple):
    """Drawn tokens on their way to the host."""

    tokens: Tensor
    scores: PendingScores | None
    num_top: dict[int, int]  # For each row that is scored.
    errors: dict[int, str]
    peaks: Tensor  # Each row's highest logit, which is NaN if any is

    def read(self) -> list[Drawn]:
        drawn = [tuple.__new__(Drawn, (token, None, None)) for token in self.tokens.tolist()]
        scores = self.scores.read() if self.scores else []
        for (row, num_top), found in zip(self.num_top.items(), scores, strict=True):
            drawn[row] = Drawn(drawn[row].token, found._replace(top=found.top[:num_top]))
        ruined = np.flatnonzero(~np.isfinite(self.peaks.numpy())).tolist()
        for row, error in (self.errors | dict.fromkeys(ruined, NOT_FINITE)).items():
            drawn[row] = Drawn(drawn[row].token, error=error)
        return drawn


class Sampler:
    """Owns each sequence's penalties and place in its grammar, which its tokens can rebuild."""

    def __init__(
        self, folder: Path, vocab_size: int, device: torch.device, kernels: SamplingKernels
    ) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._mask_bytes = 4 * -(-vocab_size // 32)
        self._device = device
        self._kernels = kernels
        self._recipes: dict[int, _Recipe] = {}
        self._penalties: dict[int, Penalties] = {}
        self._constraints: dict[int, Constraint] = {}
        no_masks = torch.empty(0, self._mask_bytes, dtype=torch.uint8, device=device)
        no_rows = torch.empty(0, dtype=torch.int64, device=device)
        kernels.forbid(torch.empty(1, vocab_size, device=device), no_rows, no_masks)  # Compiles it.

    def ready(self, sampling: Sampling) -> bool:
        return sampling.grammar is None or self._grammars.ready(sampling.grammar)

    def release(self, sequence_id: int) -> None:
        self._recipes.pop(sequence_id, None)
        self._penalties.pop(sequence_id, None)
        self._constraints.pop(sequence_id, None)

    def draw(self, logits: Tensor, rows: Sequence[Row]) -> tuple[Tensor, PendingDraws]:
        """Return the tokens on the device, and a copy for the host. It overwrites `logits`."""
        peaks = download(logits.amax(1))
        recipes = [self._recipe(row.draw) for row in rows]
        special = {index: rows[index] for index, it in enumerate(recipes) if not it.is_plain}
        wanted = ((index, row.draw.sampling.logprobs) for index, row in special.items())
        num_top = {index: count for index, count in wanted if count is not None}
        if num_top:
            scored = upload(np.array(list(num_top)), self._device)
            logprobs = (logits if len(num_top) == len(rows) else logits[scored]).log_softmax(1)
        self._penalize(logits, special)
        self._bias(logits, special)
        errors = self._constrain(logits, special)
        tokens = self._choose(logits, rows, recipes)
        scores = score(logprobs, tokens[scored], max(num_top.values())) if num_top else None
        return tokens, PendingDraws(download(tokens), scores, num_top, errors, peaks)

    def _recipe(self, draw: Draw) -> _Recipe:
        recipe, it = self._recipes.get(draw.sequence_id), draw.sampling
        if recipe is None or recipe.sampling is not it:
            is_plain = it.logprobs is None and not (
                it.needs_history or it.logit_bias or it.min_tokens
            )
            recipe = _Recipe(it, pack("4f", *self._settings(it)), is_plain)
            self._recipes[draw.sequence_id] = recipe
        return recipe

    def _penalize(self, logits: Tensor, rows: dict[int, Row]) -> None:
        states = {}
        for index, row in rows.items():
            draw = row.draw
            if penalizes(draw.sampling):
                if draw.sequence_id not in self._penalties:
                    prompt = row.tokens[: draw.num_prompt_tokens]
                    self._penalties[draw.sequence_id] = Penalties(draw.sampling, prompt)
                state = states[index] = self._penalties[draw.sequence_id]
                state.extend(row.since(state.position))
        if states:
            apply_penalties(logits, states)

    def _bias(self, logits: Tensor, rows: dict[int, Row]) -> None:
        places, amounts = [], []
        for row, (draw, position, _, _) in rows.items():
            biases = draw.sampling.logit_bias
            if position - draw.num_prompt_tokens < draw.sampling.min_tokens:
                biases = [*biases, *((token, TOO_EARLY) for token in draw.sampling.stop_token_ids)]
            for token, amount in biases:
                if 0 <= token < self._vocab_size:  # Any other id would land in another row.
                    places.append(row * self._vocab_size + token)
                    amounts.append(amount)
        if places:
            index = upload(np.array(places), self._device)
            logits.view(-1).index_add_(0, index, upload(np.array(amounts, "f4"), self._device))

    def _constrain(self, logits: Tensor, rows: dict[int, Row]) -> dict[int, str]:
        """Apply each grammar's mask. A GPU is still busy with the forward pass meanwhile."""
        bound = [i for i, row in rows.items() if row.draw.sampling.grammar is not None]
        errors: dict[int, str] = {}
        if not bound:
            return errors
        masks = np.zeros((len(bound), self._mask_bytes), np.uint8)
        for index, mask in zip(bound, masks, strict=True):
            draw = rows[index].draw
            stop_ids = [t for t in draw.sampling.stop_token_ids if 0 <= t < self._vocab_size]
            try:
                constraint = self._constraint(draw)
                constraint.extend(rows[index].since(constraint.position))
                constraint.fill(mask, stop_ids)
            except ValueError as error:
                errors[index] = f"the grammar failed: {error}"
                mask[:] = 0xFF
        device = self._device
        self._kernels.forbid(logits, upload(np.array(bound), device), upload(masks, device))
        return errors

    def _constraint(self, draw: Draw) -> "Constraint":
        if draw.sequence_id not in self._constraints:
            assert draw.sampling.grammar is not None
            started = self._grammars.start(draw.sampling.grammar, draw.num_prompt_tokens)
            self._constraints[draw.sequence_id] = started
        return self._constraints[draw.sequence_id]

    def _choose(self, logits: Tensor, rows: Sequence[Row], recipes: Sequence[_Recipe]) -> Tensor:
        packed = bytearray().join([recipe.settings for recipe in recipes])
        settings = np.frombuffer(packed, np.float32).reshape(-1, 4)
        keys = noise_keys([(draw.sampling.seed, draw.choice, at) for draw, at, _, _ in rows])
        return self._kernels.pick(
            logits, upload(settings, self._device), upload(keys, self._device)
        )

    def _settings(self, sampling: Sampling) -> tuple[float, int, float, float]:
        if sampling.temperature < 1 / MAX_TEMPERATURE or sampling.top_k == 1:
            return 0, 0, 1, 0
        top_k = sampling.top_k if sampling.top_k < self._vocab_size else 0
        return min(sampling.temperature, MAX_TEMPERATURE), top_k, sampling.top_p, sampling.min_p

    @cached_property
    def _grammars(self) -> "GrammarCache":
        from warmfleet.worker.sampling.grammars import GrammarCache  # Loads llguidance.

        return GrammarCache(self._folder, self._vocab_size)
