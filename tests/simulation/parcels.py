"""Parcels for the toy model, which notice being used by two at once."""


class ToyParcel:
    def __init__(self, max_blocks, block_bytes):
        self.max_blocks, self.block_bytes = max_blocks, block_bytes
        self.data = b""
        self.num_uses = 0

    def fill(self, num_blocks, data):
        if len(data) != num_blocks * self.block_bytes:
            raise ValueError("wrong size")
        self.data = bytes(data)

    def take(self, num_blocks):
        data, self.data = self.data, b""
        assert len(data) == num_blocks * self.block_bytes, "a parcel had two users"
        return memoryview(data)


class WithParcels:
    """Makes a `ToyRunner` a `ParcelRunner`."""

    def add_parcels(self, count, max_blocks):
        self.parcels = [ToyParcel(max_blocks, 8 * self.block_size) for _ in range(count)]

    def copy_blocks(self, copies, overwritten):
        for source, target, hidden in copies:
            self._check_idle([target.block_id] if target.tier == "device" else [])
            self._copy_block(source, target, hidden)

    def pack(self, places, parcel):
        assert len(places) <= parcel.max_blocks
        parcel.data = self.read_blocks(places)
        parcel.num_uses += 1

    def unpack(self, block_ids, parcel, first):
        self._check_idle(block_ids)
        size = parcel.block_bytes
        data, parcel.data = parcel.data[first * size : (first + len(block_ids)) * size], b""
        assert len(data) == len(block_ids) * size, "a parcel had two users"
        self.write_blocks(block_ids, data)
        parcel.num_uses += 1

    def _check_idle(self, block_ids):
        busy = self.in_flight[0][1] if self.in_flight else {}
        assert busy.keys().isdisjoint(block_ids), "a pull overwrote what a step is writing"
