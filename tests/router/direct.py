"""Drives the application with no server, so that a test sets each client's pace."""

import asyncio
import json


class Client:
    """One request. It can leave, stop reading, or hold back its body's end."""

    def __init__(self, app, path, body=None, key="a", method=None, ends=True, reads=True):
        self.status, self.headers, self.parts, self.is_whole = None, {}, [], False
        self.reading = asyncio.Event()
        if reads:
            self.reading.set()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._messages = asyncio.Queue()
        self._messages.put_nowait({"type": "http.request", "body": data, "more_body": not ends})
        scope = {"type": "http", "path": path, "headers": [(b"x-api-key", key.encode())]}
        scope |= {"method": method or ("GET" if body is None else "POST"), "query_string": b""}
        self.task = asyncio.create_task(app(scope, self._messages.get, self._send))

    def __await__(self):
        yield from asyncio.wait_for(self.task, 30).__await__()
        return self

    @property
    def text(self):
        return b"".join(self.parts).decode()

    def json(self):
        return json.loads(self.text)

    @property
    def num_unread(self):
        return self._messages.qsize()

    def upload(self, parts):
        """Send the rest of the body."""
        for at, part in enumerate(parts, 1):
            message = {"type": "http.request", "body": part, "more_body": at < len(parts)}
            self._messages.put_nowait(message)

    def leave(self):
        self._messages.put_nowait({"type": "http.disconnect"})

    async def _send(self, message):
        if "status" in message:
            self.status = message["status"]
            self.headers = {name.decode(): value.decode() for name, value in message["headers"]}
        else:
            await self.reading.wait()
            self.parts.append(message["body"])
            self.is_whole = not message.get("more_body")


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
