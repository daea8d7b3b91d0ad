"""Turns the messages of `worker.protocol` into plain values for msgpack, and back."""

from array import array
from collections.abc import Sequence
from typing import Any

from warmfleet.worker.protocol import (
    Admitted,
    Choice,
    Failure,
    Output,
    Progress,
    PromptScores,
    Recomputed,
    Request,
    Sampling,
    Score,
)


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return array("I", tokens).tobytes()


def unpack_tokens(data: bytes) -> list[int]:
    return array("I", data).tolist()


def pack_hashes(hashes: Sequence[int]) -> bytes:
    return array("Q", hashes).tobytes()


def unpack_hashes(data: bytes) -> list[int]:
    return array("Q", data).tolist()


def pack_request(request: Request) -> tuple[Any, ...]:
    number, root, tokens, hashes, *rest = request
    return (number, root, pack_tokens(tokens), pack_hashes(hashes), *rest)


def unpack_request(fields: Sequence[Any]) -> Request:
    number, root, tokens, hashes, sampling, choices, *rest = fields
    return Request(
        number,
        root,
        unpack_tokens(tokens),
        unpack_hashes(hashes),
        Sampling(*sampling),
        [Choice(choice, list(resumed)) for choice, resumed in choices],
        *rest,
    )


def unpack_progress(fields: Sequence[Any]) -> Progress:
    admitted, recomputed, prompt_scores, outputs, failures = fields
    return Progress(
        [Admitted(*item) for item in admitted],
        [Recomputed(*item) for item in recomputed],
        [PromptScores(i, start, [Score(*s) for s in scores]) for i, start, scores in prompt_scores],
        [Output(i, n, token, end, score and Score(*score)) for i, n, token, end, score in outputs],
        [Failure(*item) for item in failures],
    )
