"""Samples the next token of every sequence in a batch, each by its own settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from struct import pack
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmfleet.kernels.sampling import SamplingKernels, noise_keys
from warmfleet.worker.protocol import NOT_FINITE, Request, Sampling
from warmfleet.worker.runner.transfer import download, upload
from warmfleet.worker.sampling.logprobs import PendingScores, score
from warmfleet.worker.sampling.penalties import Penalties, PromptTokens, apply_penalties, penalizes
from warmfleet.worker.step import LATE, Draw, Drawn

if TYPE_CHECKING:
    from warmfleet.worker.sampling.pacing import Pacer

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
    newest: Sequence[int] = ()  # The last tokens before `position`, if `tokens` may lack them.

    def since(self, position: int) -> list[int]:
        split = self.position - len(self.newest)
        return [*self.tokens[position:split], *self.newest[max(position - split, 0) :]]


class _Recipe(NamedTuple):
    """What a sequence's settings come to. Working it out for every token would slow a step."""

    sampling: Sampling
    settings: bytes  # Its row for `pick`
    is_plain: bool  # Whether `pick` is all that it needs
    stop_ids: list[int]
    biases: "_Biases"
    early_biases: "_Biases"  # Those before `min_tokens`


_Biases = tuple[NDArray[np.int64], NDArray[np.float32]]  # Tokens, and what is added to each


class PendingDraws(NamedTuple):
    """Drawn tokens on their way to the host."""

    tokens: Tensor
    scores: PendingScores | None
    num_top: dict[int, int]  # For each row that is scored.
    errors: dict[int, str]
    peaks: Tensor  # Each row's highest logit, which is NaN if any is
    late: Sequence[int] = ()  # The sequences whose draws are void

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
        self._last_recipe: _Recipe | None = None
        self._pacer: Pacer | None = None  # Made for the first grammar
        no_masks = torch.empty(0, self._mask_bytes, dtype=torch.uint8, device=device)
        no_rows = torch.empty(0, dtype=torch.int64, device=device)
        kernels.forbid(torch.empty(1, vocab_size, device=device), no_rows, no_masks)  # Compiles it.

    def ready(self, sampling: Sampling) -> bool:
        return sampling.grammar is None or self._pacing().grammars.ready(sampling.grammar)

    def expect(self, request: Request, histories: Mapping[int, Sequence[int]]) -> None:
        if request.sampling.grammar is not None:
            self._pacing().expect(request, histories)
        if penalizes(request.sampling):
            prompt = PromptTokens(request.tokens)
            self._penalties |= {id_: Penalties(request.sampling, prompt) for id_ in histories}

    def can_draw(self, sequence_id: int) -> bool:
        return self._pacing().can_draw(sequence_id)

    def forced(self, sequence_id: int) -> Sequence[int] | None:
        return self._pacing().forced(sequence_id)

    def unready(self, patience_s: float) -> list[int]:
        return self._pacer.unready(patience_s) if self._pacer else []

    def release(self, sequence_id: int) -> None:
        self._recipes.pop(sequence_id, None)
        self._penalties.pop(sequence_id, None)
        if self._pacer:
            self._pacer.release(sequence_id)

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
        self._bias(logits, special, recipes)
        errors = self._constrain(logits, special, recipes)
        late = [rows[index].draw.sequence_id for index, error in errors.items() if error == LATE]
        tokens = self._choose(logits, rows, recipes)
        scores = score(logprobs, tokens[scored], max(num_top.values())) if num_top else None
        return tokens, PendingDraws(download(tokens), scores, num_top, errors, peaks, late)

    def _recipe(self, draw: Draw) -> _Recipe:
        recipe = self._recipes.get(draw.sequence_id)
        if recipe is None or recipe.sampling is not draw.sampling:
            recipe = self._last_recipe  # A request's choices begin side by side, and share one.
            if recipe is None or recipe.sampling is not draw.sampling:
                recipe = self._last_recipe = self._new_recipe(draw.sampling)
            self._recipes[draw.sequence_id] = recipe
        return recipe

    def _new_recipe(self, it: Sampling) -> _Recipe:
        is_plain = it.logprobs is None and not (it.needs_history or it.logit_bias or it.min_tokens)
        # Any other id would land in another row.
        stop_ids = [token for token in it.stop_token_ids if 0 <= token < self._vocab_size]
        biases = [pair for pair in it.logit_bias if 0 <= pair[0] < self._vocab_size]
        early = biases + [(token, TOO_EARLY) for token in stop_ids]
        tokens = np.array([token for token, _ in early], np.int64)
        amounts = np.array([amount for _, amount in early], np.float32)
        usual = tokens[: len(biases)], amounts[: len(biases)]
        settings = pack("4f", *self._settings(it))
        return _Recipe(it, settings, is_plain, stop_ids, usual, (tokens, amounts))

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

    def _bias(self, logits: Tensor, rows: dict[int, Row], recipes: Sequence[_Recipe]) -> None:
        places, amounts = [], []
        for index, (draw, position, _, _) in rows.items():
            is_early = position - draw.num_prompt_tokens < draw.sampling.min_tokens
            tokens, added = recipes[index].early_biases if is_early else recipes[index].biases
            if len(tokens):
                places.append(index * self._vocab_size + tokens)
                amounts.append(added)
        if places:
            where = upload(np.concatenate(places), self._device)
            logits.view(-1).index_add_(0, where, upload(np.concatenate(amounts), self._device))

    def _constrain(
        self, logits: Tensor, rows: dict[int, Row], recipes: Sequence[_Recipe]
    ) -> dict[int, str]:
        """Apply each grammar's mask. A GPU is still busy with the forward pass meanwhile."""
        bound = [i for i, row in rows.items() if row.draw.sampling.grammar is not None]
        errors: dict[int, str] = {}
        if not bound:
            return errors
        pacer, masks = self._pacing(), np.full((len(bound), self._mask_bytes), 0xFF, np.uint8)
        for index, mask in zip(bound, masks, strict=True):
            try:
                if allowed := pacer.mask(rows[index]):
                    allowed.write(mask, recipes[index].stop_ids)
                else:
                    errors[index] = LATE
            except ValueError as error:
                errors[index] = f"the grammar failed: {error}"
        device = self._device
        self._kernels.forbid(logits, upload(np.array(bound), device), upload(masks, device))
        return errors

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

    def _pacing(self) -> "Pacer":
        if self._pacer is None:
            from warmfleet.worker.sampling import grammars, pacing  # They load llguidance.

            self._pacer = pacing.Pacer(grammars.GrammarCache(self._folder, self._vocab_size))
        return self._pacer
