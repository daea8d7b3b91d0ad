"""Does a disk planner's jobs on files that are kept in memory: late, in pieces, or not at all."""

from collections import Counter, deque
from itertools import count

from warmfleet.worker.protocol import disk_hash, state_hash
from warmfleet.worker.scheduling.disk_planner import Delete, DiskLimits, Read, Write


class ToyDisk:
    """Without `random` it has no faults, and `work` does all that there is."""

    def __init__(self, engine, limits=None, random=None, files=None):
        self.engine, self.random, self.size = engine, random, engine.capacity.block_size
        self.block_bytes = 8 * self.size
        limits = {"max_bytes": 1 << 20, "block_bytes": self.block_bytes} | (limits or {})
        self.planner = engine.add_disk(DiskLimits(**limits))
        self.files = {} if files is None else files  # Name -> run, root, tokens, data
        self.chores, self.reads = deque(), []
        self.imported = Counter()  # Tokens by request
        self.read_s = 1e-4  # For each read
        self._numbers = count(max(map(int, self.files), default=0) + 1)
        self.restart()

    def restart(self):
        self.planner.catalog.clear()
        files = [(name, file[0]) for name, file in self.files.items()]
        self.planner.adopt(files, self.planner.num_resets)

    def reset(self):
        """The engine has been reset."""
        self._take_jobs()
        self.chores.append(self.files.clear)

    @property
    def is_idle(self):
        self._take_jobs()
        return not (self.chores or self.reads)

    def work(self):
        while not self.is_idle and not self._chance(0.3):
            if self.reads and (not self.chores or not self._chance(0.5)):
                self._read(self.reads.pop(0))
            else:
                self.chores.popleft()()

    def announced(self):
        hashes = set()
        for entry in self.planner.catalog.entries:
            if entry.name:
                hashes.update(
                    [state_hash(entry.run.after)] if entry.run.position else entry.own_hashes
                )
        return set(map(disk_hash, hashes))

    def check(self):
        catalog, planner = self.planner.catalog, self.planner
        assert catalog.num_bytes == sum(catalog.size(it.run) for it in catalog.entries)
        assert catalog.num_bytes <= catalog.max_bytes, "the disk is over its size"
        assert planner.num_reserved == sum(cost for _, cost in planner.readers.values())
        assert all(seq.state == "waiting" for seq in planner.readers)
        for entry in catalog.entries:
            parent = entry.parent
            assert not parent or parent in catalog.entries, "a run has lost its parent"
            assert not (parent and entry.name) or parent.name, "a file follows no file"
        if self.is_idle:
            assert not planner.readers, "a prompt waits for a read that has ended"
            assert set(self.files) == {it.name for it in catalog.entries}, "a file was leaked"

    def _chance(self, chance):
        return self.random is not None and self.random.random() < chance

    def _take_jobs(self):
        for job in self.planner.take_jobs():
            match job:
                case Read():
                    self.reads.append(job)
                case Write():
                    self.chores += [lambda j=job, it=it: self._write(j, it) for it in job.entries]
                case Delete(names):
                    self.chores += [lambda it=it: self.files.pop(it, None) for it in names]

    def _write(self, job, entry):
        engine, run, name = self.engine, entry.run, None
        tokens = list(job.tokens[: run.position or entry.stop * self.size])
        if run.position:
            found, data = engine.export_state(job.root, tokens, 0, run.num_blocks)
        else:
            found, data = engine.export_blocks(
                job.root, tokens, job.hashes, run.first, run.num_blocks
            )
        is_full = self._chance(0.02)
        if found == run.num_blocks and not (entry.is_gone or is_full or self._chance(0.05)):
            name = f"{next(self._numbers):06}"
            self.files[name] = run, job.root, tokens, data
        self.planner.finish_write(entry, name, is_full)

    def _open(self, entry, request, length):
        """A file's data, if it is whole and is of this prompt, as far as `length`."""
        _, root, tokens, data = self.files.get(entry.name, (None, None, [], b""))
        is_ours = (root, tokens[:length]) == (request.root, list(request.tokens[:length]))
        if is_ours and not self._chance(0.03):
            return data
        self.planner.catalog.remove(entry)
        return None

    def _read(self, read):
        request, stored, engine = read.request, read.stored, self.engine
        prefix = request.root, request.tokens, request.hashes
        stops = [*(entry.start for entry in stored.runs[1:]), stored.num_blocks]
        for entry, stop in zip(stored.runs, stops, strict=True):
            if stop <= read.first:
                continue
            if read.is_over or not (data := self._open(entry, request, stop * self.size)):
                break
            first, number = entry.run.first, stop - entry.run.first
            data = data[: number * self.block_bytes]
            taken = engine.import_blocks(*prefix, first, number, data, request.id)
            self.imported[request.id] += taken * self.size
        if stored.state:
            tokens = request.tokens[: stored.num_tokens]
            data = not read.is_over and self._open(stored.state, request, len(tokens))
            if data and engine.import_state(request.root, tokens, request.hashes, data, request.id):
                self.imported[request.id] += len(tokens)
            else:
                engine.drop_stateless(request.root, tokens, read.first)
        self.planner.finish_read(
            read, stored.num_tokens, 100 if self._chance(0.01) else self.read_s
        )
