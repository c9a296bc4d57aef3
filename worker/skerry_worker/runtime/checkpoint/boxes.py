"""Places in a whole tensor, seen as a matrix: its first dimension by all the others."""

from collections.abc import Iterator
from typing import NamedTuple

from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.ranges import overlap, shifted, width


class Box(NamedTuple):
    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return width(self.rows), width(self.columns)

    def meet(self, other: "Box") -> "Box | None":
        common = Box(overlap(self.rows, other.rows), overlap(self.columns, other.columns))
        return common if all(common.shape) else None

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """As an index into a tensor that holds `outer`."""
        return shifted(self.rows, -outer.rows.start), shifted(self.columns, -outer.columns.start)


def boxes_of(piece: Piece, run: slice) -> Iterator[tuple[slice, Box]]:
    """A run of a flattened piece is at most three boxes: a row's end, whole rows, a row's start.

    Each comes with the part of the run that it holds.
    """
    shape = piece.parameter.shape
    length = shape[1:].numel() if shape else 1
    top, left = (0, piece.run.start) if piece.dim else (piece.run.start, 0)
    at = run.start
    while at < run.stop:
        row, column = divmod(at, length)
        rows = max(1, (run.stop - at) // length) if column == 0 else 1
        columns = min(length - column, run.stop - at)
        box = Box(
            shifted(slice(row, row + rows), top), shifted(slice(column, column + columns), left)
        )
        yield shifted(slice(at, at + rows * columns), -run.start), box
        at += rows * columns
