"""An event loop on a virtual clock, shared by processes that can be frozen and killed.

Every callback belongs to the process in whose context it was scheduled. Those of a process that is
not running are set aside, so it stops between any two of them and cleans nothing up.
"""

import asyncio
from contextvars import Context, ContextVar
from heapq import heappop, heappush
from itertools import count

OWNER = ContextVar("owner")


class SimulatedProcess:
    def __init__(self, loop, name):
        self.loop, self.name = loop, name
        self.is_alive = self.is_running = True
        self.backlog = []
        self.on_death = {}  # What the kernel does for it: closing its sockets.
        self.context = Context()
        self.context.run(OWNER.set, self)
        loop.processes.append(self)

    def start(self, job):
        return self.loop.create_task(job, context=self.context.copy())

    def freeze(self):
        self.is_running = False

    def thaw(self):
        if self.is_alive:
            self.is_running = True
            self.loop._ready.extend(self.backlog)
            self.backlog.clear()

    def kill(self):
        self.is_alive = self.is_running = False
        for close in list(self.on_death):
            close()


class VirtualLoop(asyncio.BaseEventLoop):
    """`network` stands in for the sockets."""

    def __init__(self):
        super().__init__()
        self.now_s = 0.0
        self.network = None
        self.thread_delay_s = self.disk_delay_s = lambda: 0.0
        self._due_s = {}
        self.processes, self.errors = [], []
        self._timers, self._order = [], count()
        self._tasks = []  # A collected task would run its `finally` blocks at a random moment.

    def run(self, job):
        """Run `job` to its end, or to the first error in a callback, and then end every task."""
        try:
            return self.run_until_complete(job)
        except RuntimeError:
            if self.errors:
                raise self.errors[0] from None
            raise
        finally:
            self._end_tasks()

    def time(self):
        return self.now_s

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        heappush(self._timers, (when, next(self._order), handle))
        return handle

    def create_task(self, coro, **options):
        self._tasks.append(super().create_task(coro, **options))
        return self._tasks[-1]

    def call_exception_handler(self, context):
        self.errors.append(context.get("exception") or AssertionError(context["message"]))
        self.stop()

    async def create_connection(self, protocol_factory, host, port):
        return await self.network.connect(protocol_factory, (host, port))

    async def create_server(self, protocol_factory, host, port):
        return self.network.listen(protocol_factory, (host, 1))

    def run_in_executor(self, executor, work, *arguments):
        """Another thread does the work a while later, whatever has become of its future."""
        result = self.create_future()

        def run():
            try:
                finish, outcome = result.set_result, work(*arguments)
            except (ValueError, OSError) as error:
                finish, outcome = result.set_exception, error
            if not result.cancelled():
                finish(outcome)

        if executor is None:
            self.call_later(self.thread_delay_s(), run)
        else:  # The disk's threads, which take their work in order
            due_s = max(self._due_s.get(executor, 0), self.now_s + self.disk_delay_s())
            self._due_s[executor] = due_s
            self.call_at(due_s, run)
        return result

    def _write_to_self(self):
        """No other thread needs to wake this loop."""

    def _run_once(self):
        ready, timers = self._ready, self._timers
        while not ready and not self._stopping:
            when, _, handle = heappop(timers)
            if not handle._cancelled:
                self.now_s = max(self.now_s, when)
                ready.append(handle)
        while ready:
            handle = ready.popleft()
            owner = handle._context.get(OWNER)
            if owner is not None and not owner.is_running:
                owner.backlog.append(handle)
            elif not handle._cancelled:
                handle._run()

    def _end_tasks(self):
        for process in self.processes:
            process.is_alive = True
            process.thaw()
        while unfinished := [task for task in self._tasks if not task.done()]:
            for task in unfinished:
                task.cancel()
            self.stop()
            self.run_forever()
        for task in self._tasks:
            task._log_traceback = False
        self.close()
