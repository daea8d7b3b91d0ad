"""Tokenizes a very long text in overlapping windows.

In one call, a tokenizer takes over 100 bytes of memory for each character, and cannot be stopped.
A cut changes only the tokens near it. So each window starts inside the one before, and takes over
at a seam: a run of tokens, away from both cuts, on which the two agree in ids and in places.
"""

from tokenizers import Tokenizer

from warmfleet.router.threads import stop_if_abandoned

WINDOW_CHARS = 2**16
OVERLAP_TOKENS = 96  # The seam is the middle third.
MAX_SHIFT_CHARS = 16

Placed = tuple[int, int]  # A token, and where it starts in the whole text.


def tokenize_long(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int] | None:
    """None if no seam was found."""
    tokens: list[int] = []
    stop, third = WINDOW_CHARS, OVERLAP_TOKENS // 3
    window = _place(tokenizer, text, 0, stop)
    while stop < len(text):
        if len(window) <= OVERLAP_TOKENS:
            return None
        cut, seam = window[-OVERLAP_TOKENS][1], window[-2 * third : -third]
        # SentencePiece adds a space at a cut, which puts a run of like characters out of step.
        starts = range(cut, cut + MAX_SHIFT_CHARS)
        start = next((at for at in starts if _from(seam, _place(tokenizer, text, at, stop))), None)
        if start is None:
            return None
        tokens += [token for token, _ in window[: -2 * third]]
        stop += WINDOW_CHARS
        window = _from(seam, _place(tokenizer, text, start, stop))
    if not window:
        return None
    tokens += [token for token, _ in window]
    before, after = _special_tokens(tokenizer) if add_special_tokens else ([], [])
    return before + tokens + after


def _place(tokenizer: Tokenizer, text: str, start: int, stop: int) -> list[Placed]:
    stop_if_abandoned()
    (found,) = tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)
    return [(token, start + at) for token, (at, _) in zip(found.ids, found.offsets, strict=True)]


def _from(seam: list[Placed], window: list[Placed]) -> list[Placed]:
    """The window from the seam on, or [] if it does not hold the seam."""
    places = range(min(len(window), 4 * OVERLAP_TOKENS))
    return next((window[at:] for at in places if window[at : at + len(seam)] == seam), [])


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before a text, and those after it."""
    sample = tokenizer.encode("a")
    own = [at for at, is_added in enumerate(sample.special_tokens_mask) if not is_added]
    return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
