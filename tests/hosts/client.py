"""A client that costs little, so that on a small machine the cores go to the cluster."""

import http.client
import json
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


@dataclass
class Reply:
    body: dict  # The request.
    texts: list
    sent_s: float
    ended_s: float | None = None
    logprobs: list = field(default_factory=list)
    worker: str | None = None
    usage: dict | None = None
    cut_by: Exception | None = None
    tenant: str = "default"

    @property
    def counts(self):
        """What this reply says that it added to the totals."""
        hit = self.usage["prompt_tokens_details"]["cached_tokens"]
        values = (1, self.usage["prompt_tokens"], hit, self.usage["completion_tokens"])
        return dict(zip(COUNTS, values, strict=True))

    @property
    def most_counts(self):
        """The most that its request can add. No token is shorter than a character."""
        prompt, output = len(self.body["prompt"]), self.body["n"] * self.body["max_tokens"]
        return dict(zip(COUNTS, (1, prompt, prompt, output), strict=True))

    @property
    def sources(self):
        return self.usage["prompt_tokens_details"]["sources"]


class Client:
    """One connection, kept alive. A broken one gives a cut reply, and an error of ours raises."""

    def __init__(self, url, tenant="default", key=None):
        self._tenant, self._headers = (
            tenant,
            {"Content-Type": "application/json", **key_header(key)},
        )
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)

    def close(self):
        self._connection.close()

    def complete(self, body):
        reply = Reply(body, [""] * body["n"], time.monotonic(), tenant=self._tenant)
        try:
            self._exchange(reply)
        except (ConnectionError, EOFError, http.client.HTTPException) as error:
            self.close()
            reply.cut_by = error
        reply.ended_s = time.monotonic()
        return reply

    def _exchange(self, reply):
        self._connection.request(
            "POST", "/v1/completions", json.dumps(reply.body).encode(), self._headers
        )
        response = self._connection.getresponse()
        data = response.read()
        if response.status >= 500 and "json" not in response.getheader("content-type", ""):
            raise EOFError(f"the proxy gave a {response.status}")  # Our own errors are JSON.
        assert response.status == 200, (response.status, data)
        reply.worker = response.getheader("x-warmfleet-worker")
        for line in data.splitlines():
            if line.startswith((b"data: {", b"{")):
                self._take(reply, json.loads(line.removeprefix(b"data: ")))
        assert reply.usage, f"a response ended with no usage: {data[-200:]}"

    def _take(self, reply, chunk):
        assert "error" not in chunk, chunk
        reply.usage = chunk.get("usage") or reply.usage
        for choice in chunk["choices"]:
            reply.texts[choice["index"]] += choice["text"]
            if choice["logprobs"]:
                reply.logprobs += choice["logprobs"]["token_logprobs"]


def key_header(key):
    return {"x-api-key": key} if key else {}


def completion(prompt, max_tokens, **fields):
    """The body of a streamed request that gives the same text whenever it is sent."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "n": 1}
    body |= {"temperature": 0.8, "seed": 0, "stream": True, **fields}
    return body | {"stream_options": {"include_usage": True}} if body["stream"] else body
