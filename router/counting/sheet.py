"""A table of counts by name and tenant, and its packed form."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

Counts = NDArray[np.int64]

_read = msgpack.Decoder(tuple[list[str], list[str], bytes, dict[str, int]]).decode


class Sheet:
    """Whole numbers only, so that sheets add up to the same in any order."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}  # Each with its row in `counts`.
        self.tenants: dict[str, int] = {}  # Each with its column.
        self.counts: Counts = np.zeros((0, 0), np.int64)
        self.cells: Counter[str] = Counter()  # Those of the histograms, which have no tenant.

    @classmethod
    def of(cls, tenants: Mapping[str, Mapping[str, int]], cells: Mapping[str, int]) -> "Sheet":
        names = dict.fromkeys(chain.from_iterable(tenants.values()))
        rows = [[counts.get(name, 0) for counts in tenants.values()] for name in names]
        sheet = cls()
        sheet._add(names, tenants, np.array(rows, np.int64).reshape(len(names), len(tenants)))
        sheet.cells.update(cells)
        return sheet

    def pack(self) -> bytes:
        # All the lowest bytes come first, and so on, which leaves long runs of zeros to compress.
        planes = self.counts.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes()
        fields = [*self.names], [*self.tenants], planes, self.cells
        return zlib.compress(msgpack.encode(fields), 1)

    def add(self, packed: bytes, sign: int = 1, only: str | None = None) -> None:
        """Add a packed sheet, or with a `sign` of -1 take it away. `only` keeps to one tenant."""
        names, tenants, data, cells = _read(zlib.decompress(packed))
        planes = np.frombuffer(data, np.uint8).reshape(8, len(names), len(tenants))
        if only is not None:
            if only not in tenants:
                return
            planes, tenants, cells = planes[:, :, tenants.index(only), None], [only], {}
        counts = planes.transpose(1, 2, 0).copy().view("<i8")[:, :, 0]
        self._add(names, tenants, sign * counts)
        for name, value in cells.items():
            self.cells[name] += sign * value

    def row(self, name: str) -> Counts:
        if name not in self.names:
            return np.zeros(len(self.tenants), np.int64)
        return self.counts[self.names[name]]

    def _add(self, names: Collection[str], tenants: Collection[str], counts: Counts) -> None:
        rows, columns = _places(self.names, names), _places(self.tenants, tenants)
        self.counts = grown(self.counts, (len(self.names), len(self.tenants)))
        self.counts[rows[:, None], columns] += counts


def grown(counts: Counts, shape: tuple[int, ...]) -> Counts:
    """The same counts, with zeros for the names and tenants that have come since."""
    if counts.shape == shape:
        return counts
    larger = np.zeros(shape, np.int64)
    larger[: counts.shape[0], : counts.shape[1]] = counts
    return larger


def _places(places: dict[str, int], keys: Collection[str]) -> NDArray[np.intp]:
    return np.array([places.setdefault(key, len(places)) for key in keys], np.intp)
