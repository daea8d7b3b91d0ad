"""The real engine and cache, over a runner that says its lines in place of computing.

No model that runs on a CPU in minutes can drive a coding agent. The lines are in the model's
folder, and the runner notes there how much of each prompt it had to compute.
"""

import json

from benchmarks.standin import CACHE_TOKENS, EmptyRunner
from warmfleet.worker.engine import Engine
from warmfleet.worker.step import Drawn, StepResult
from warmfleet.worker.tokenizer import load_tokenizer

CUE = "Checking the notes."  # Every line but the last has it, so a prompt shows whose turn it is.
TASK = "What do my notes say?"


class Actor(EmptyRunner):
    def __init__(self, folder, num_blocks):
        super().__init__(num_blocks)
        self._stage = folder.parent
        self._tokenizer = load_tokenizer(folder)
        self._hits, self._lines = {}, {}

    def launch(self, step):
        self._drawn = []
        for span in step.spans:
            self._hits.setdefault(span.sequence_id, span.start)
            for draw in span.draws:
                if draw.sequence_id not in self._lines:
                    self._lines[draw.sequence_id] = self._choose(span)
                line = self._lines[draw.sequence_id]
                self._drawn.append(Drawn(line[span.stop - draw.num_prompt_tokens]))

    def collect(self):
        return StepResult(self._drawn, [])

    def _choose(self, span):
        tokens = list(span.tokens[: span.stop])
        prompt = self._tokenizer.decode(tokens)
        lines = json.loads((self._stage / "lines.json").read_text())
        turn = min(prompt.count(CUE), len(lines) - 1)
        with (self._stage / "prompts.jsonl").open("a") as log:
            record = {"text": prompt, "size": len(tokens), "hit": self._hits[span.sequence_id]}
            print(json.dumps(record), file=log)
        opening, rest = lines[turn]
        text = rest if prompt.rstrip().endswith(opening.strip()) else opening + rest
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        return [*encoded, self._tokenizer.eos_token_id]


def build_engine(config):
    num_blocks = CACHE_TOKENS // config.scheduler.block_size
    return Engine(config.scheduler, Actor(config.folder, num_blocks))
