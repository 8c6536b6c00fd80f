"""The range of one tensor dimension that a tensor-parallel rank loads."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class DimShard:
    """The indices from `start` to `stop` of a dimension of length `size`."""

    size: int
    start: int
    stop: int

    @classmethod
    def unsharded(cls, size: int) -> Self:
        return cls(size, 0, size)

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def __len__(self) -> int:
        return self.stop - self.start

    def divide(self, unit_size: int) -> "DimShard":
        """Return this shard in units of `unit_size` indices, to which it must be aligned."""
        return DimShard(self.size // unit_size, self.start // unit_size, self.stop // unit_size)

    def offset_into(self, fused_size: int, offset: int) -> "DimShard":
        """Return this shard within a fused dimension of length `fused_size`, where its dimension starts at `offset`."""
        return DimShard(fused_size, offset + self.start, offset + self.stop)
