"""Records a router's traffic as a trace that `warmfleet replay` reads."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import orjson


class TraceRecorder:
    """Appends a line for each request, in one write, so that routers can share a file."""

    def __init__(self, path: Path | str, block_size: int) -> None:
        self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115
        self._block_size = block_size

    def record(
        self,
        now_s: float,
        hashes: Sequence[int],
        num_prompt_tokens: int,
        num_output_tokens: int,
        marks: Sequence[int] = (),
    ) -> None:
        """`now_s` is the arrival, on a clock that all routers share.

        `hashes` may run on through the answer, which lets a replay see the next turn hit it.
        """
        num_blocks = -(-num_prompt_tokens // self._block_size)
        ids = [block >> 11 for block in hashes]  # 53 bits pass through any JSON tool unchanged.
        ids += [secrets.randbits(53) for _ in range(num_blocks - len(ids))]
        record = {
            "timestamp": round(now_s * 1000),
            "input_length": num_prompt_tokens,
            "output_length": num_output_tokens,
            "hash_ids": ids[:num_blocks],
            "output_hash_ids": ids[num_blocks:],
            "block_size": self._block_size,
            **({"marks": list(marks)} if marks else {}),
        }
        self._file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))

    def close(self) -> None:
        self._file.close()
