"""A Backend that says what a test tells it to, and a real HTTP server in front of it."""

import asyncio
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager

import uvicorn

from warmfleet.router.api.app import build_app
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Sources
from warmfleet.worker.protocol import Output, PromptScores, Score


def score_of(token, num_top):
    """The token is always the likeliest, and the ids after it follow."""
    logprob = -(token % 97 + 1) / 100
    return Score(logprob, [(token + rank, logprob - rank) for rank in range(num_top)])


class ScriptedStream:
    worker_id = "scripted"

    def __init__(self, backend, job, reply, sources):
        self.backend = backend
        self.job = job
        self.sources = sources
        self.num_counted = 0
        self.num_closes = 0
        self.num_reads = 0
        self.stopped = []
        self.outputs = {choice: deque(self._outputs(choice, reply)) for choice in range(job.n)}

    def _outputs(self, choice, reply):
        sampling = self.job.sampling
        if not sampling.max_tokens:
            yield Output(0, choice, None, "length")
            return
        script = [*reply, *[self.backend.model.end_tokens[0]] * sampling.max_tokens]
        for count, token in enumerate(script, 1):
            finish = "length" if count == sampling.max_tokens else None
            finish = "stop" if token in sampling.stop_token_ids else finish
            score = None if sampling.logprobs is None else score_of(token, sampling.logprobs)
            yield Output(0, choice, token, finish, score)
            if finish:
                return

    async def read(self):
        backend = self.backend
        await asyncio.sleep(backend.delay_s)
        self.num_reads += 1
        if backend.read_refusal and self.num_reads > backend.reads_before_refusal:
            raise backend.read_refusal
        if self.num_reads == 1 and (num_top := self.job.prompt_logprobs) is not None:
            return [PromptScores(0, 1, [score_of(t, num_top) for t in self.job.tokens[1:]])]
        return [
            outputs.popleft()
            for _ in range(backend.tokens_per_read)
            for outputs in self.outputs.values()
            if outputs
        ]

    def count(self, num_tokens):
        assert not self.num_closes
        self.num_counted += num_tokens

    def stop(self, choice):
        self.stopped.append(choice)
        self.outputs[choice].clear()

    async def close(self):
        self.num_closes += 1


class Scripted:
    """Each job takes the next reply, a text or token ids; the last one repeats.

    A prompt's hit is what it shares with an earlier prompt and reply of its namespace and salt.
    """

    def __init__(self, model, replies=("Hello there.",)):
        self.model = model
        self.reset(*replies)

    def reset(self, *replies):
        self.max_model_len = 8192
        self.healthy = True
        self.delay_s = 0.0
        self.tokens_per_read = 1
        self.submit_refusal = None
        self.submits_before_refusal = 0
        self.read_refusal = None
        self.reads_before_refusal = 0
        self.streams = []
        self.cache = {}
        self.say(*replies or ["Hello there."])

    def say(self, *replies):
        encode = self.model.tokenizer.encode
        self.replies = deque(
            encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
            for reply in replies
        )

    @property
    def jobs(self):
        return [stream.job for stream in self.streams]

    def submit(self, job):
        if self.submit_refusal and len(self.streams) >= self.submits_before_refusal:
            raise self.submit_refusal
        reply = self.replies.popleft() if len(self.replies) > 1 else self.replies[0]
        seen = (
            self.cache.setdefault((job.namespace, job.cache_salt), []) if job.cache_prompt else []
        )
        hit = max((shared_length(job.tokens[:-1], earlier) for earlier in seen), default=0)
        seen.append([*job.tokens, *reply[: job.sampling.max_tokens]])
        sources = Sources(device=hit, new=len(job.tokens) - hit - 1, required=1)
        self.streams.append(ScriptedStream(self, job, reply, sources))
        return self.streams[-1]

    async def reset_cache(self):
        self.cache.clear()

    async def metrics(self):
        return f"requests_total {len(self.streams)}\n".encode()

    async def stats(self, tenant):
        names = {job.tenant for job in self.jobs if tenant in (None, job.tenant)}
        return {"model": self.model.name, "tenants": {name: {} for name in names}}


def shared_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


@contextmanager
def serve(backend, model, keyring=None, vault=None, accounts=None, **settings):
    """Serve the real application on a loopback port, and yield its URL."""
    app = build_app(backend, model, keyring or Keyring(), vault, accounts, **settings)
    config = uvicorn.Config(app, lifespan="off", log_level="warning", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.005)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
