"""The copies that the next step will make, in order."""

from collections.abc import Collection, Sequence

from warmfleet.worker.step import Copy, Place, Tier


class CopyList(list[Copy]):
    def __init__(self) -> None:
        self.moving: set[int] = set()  # Device blocks whose copy has the host at its start or end

    def duplicate(self, source: Place, target: int, hidden: bool) -> None:
        """Copy a block of either tier to one on the device."""
        self.append(Copy(source, Place("device", target), hidden))
        if source.tier == "host" or source.block_id in self.moving:
            self.moving.add(target)

    def move(
        self, tier: Tier, sources: Sequence[int], room: Sequence[int], hidden: Collection[int]
    ) -> list[int]:
        """Copy blocks from a tier to `room` in the other, and return where each goes."""
        other: Tier = "host" if tier == "device" else "device"
        # Pairing both sides in order keeps neighbours together, so that they copy as one run.
        order, targets = sorted(range(len(sources)), key=sources.__getitem__), list(sources)
        for index, target in zip(order, sorted(room), strict=True):
            source, targets[index] = sources[index], target
            self.append(Copy(Place(tier, source), Place(other, target), source in hidden))
        self.moving.update(sources if tier == "device" else room)
        return targets
