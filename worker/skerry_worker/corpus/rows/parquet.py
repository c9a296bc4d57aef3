"""Rows from Parquet. Only the columns that could make documents are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skerry_worker.corpus.documents.columns import (
    RowError,
    find_columns,
    fold,
    is_known,
    unknown_columns,
)
from skerry_worker.corpus.documents.marks import HOLDERS, check_not_one_of_two, is_mark
from skerry_worker.corpus.files.remote import cause_of
from skerry_worker.corpus.rows.compression import BLOCK_BYTES, check_expansion
from skerry_worker.corpus.rows.source import Reading, Source
from skerry_worker.corpus.rows.structs import row_restorer

BATCH_ROWS = 256


def read_parquet(reading: Reading) -> Iterator[tuple[int, dict[str, Any]]]:
    source = reading.source
    with _opened(source) as table:
        names = table.schema_arrow.names
        try:
            columns = find_columns(names, source.columns)
            if columns is None:
                raise RowError(unknown_columns(names, source.columns))
            check_not_one_of_two(columns.needed[-1], names)
        except RowError as error:
            raise source.error(str(error)) from None
        start, stop, number = source.stretch or (0, table.num_row_groups, 1)
        # Rows of one table may differ in shape. What ids were made from is not worth reading.
        others = [n for n in names if is_mark(n) or (columns.shape != "tokens" and is_known(n))]
        for field in table.schema_arrow:
            if fold(field.name) in HOLDERS and str(field.type).startswith("struct"):
                others += [f"{field.name}.{each.name}" for each in field.type if is_mark(each.name)]
        wanted, expanded = list(dict.fromkeys([*columns.names.values(), *others])), 0
        for group in range(start, stop):
            stored, rows = _group_size(table, group)
            for batch in table.iter_batches(BATCH_ROWS, [group], wanted, use_threads=False):
                expanded += batch.nbytes
                check_expansion(source, source.size, expanded)
                reading.done += stored * len(batch) // max(rows, 1)
                yield from _rows(batch, number, source)
                number += len(batch)


def _rows(batch: Any, first: int, source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    has_maps = any("map<" in str(field.type) for field in batch.schema)
    restore = row_restorer(batch.schema)
    for number, row in enumerate(
        batch.to_pylist(maps_as_pydicts="lossy" if has_maps else None), first
    ):
        try:
            restore(row)
        except RowError as error:
            raise source.error(str(error), number) from None
        yield number, row


def row_groups(source: Source) -> list[tuple[int, int]]:
    """The stored bytes and the rows of each."""
    with _opened(source) as table:
        return [_group_size(table, group) for group in range(table.num_row_groups)]


def _group_size(table: Any, index: int) -> tuple[int, int]:
    group = table.metadata.row_group(index)
    stored = sum(group.column(at).total_compressed_size for at in range(group.num_columns))
    return stored, group.num_rows


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    import pyarrow.parquet  # here, since it is large and most jobs do without

    with source.open() as file:
        try:
            # Without a buffer's size, a whole column of a row group would be read at once.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise source.error(f"this is not a whole Parquet file ({cause_of(error)}).") from None
