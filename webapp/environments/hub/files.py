"""Reads one of the hub's data files."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import BinaryIO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from webapp.environments.hub.layout import format_of
from webapp.tables import MAX_BYTES, Table, read_table
from webapp.tables.table import invalid, too_many_bytes


def read_file(path: Path, max_rows: int | None) -> Table:
    """It may give more than `max_rows`. Parquet and JSON Lines are read no further than needed."""
    kind = format_of(path.name)
    try:
        if path.suffix == ".parquet":
            return _read_parquet(path, max_rows)
        with cast(BinaryIO, gzip.open(path) if path.suffix == ".gz" else path.open("rb")) as file:
            by_lines = kind in (".jsonl", ".ndjson")
            content = _first_lines(file, max_rows) if max_rows and by_lines else file.read(MAX_BYTES + 1)
    except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
        raise invalid(f"the file is damaged or cut short: {error}") from None
    return read_table(io.BytesIO(content), f"rows{kind}")


def _first_lines(file: BinaryIO, count: int) -> bytes:
    content = bytearray()
    while count and (line := file.readline(MAX_BYTES + 1 - len(content))):
        content += line
        count -= bool(line.strip())
    return bytes(content)


def _read_parquet(path: Path, max_rows: int | None) -> Table:
    with pq.ParquetFile(path) as source, path.open("rb") as whole:
        table = read_table(_first_rows(source, max_rows) if max_rows else whole, path.name)
        return _with_label_names(table, source.schema_arrow.metadata or {})


def _first_rows(source: pq.ParquetFile, count: int) -> BinaryIO:
    head, size = io.BytesIO(), 0
    with pq.ParquetWriter(head, source.schema_arrow) as writer:
        for batch in source.iter_batches(batch_size=256):
            writer.write_batch(batch[:count])
            if (size := size + batch.nbytes) > MAX_BYTES:
                raise too_many_bytes(" once unpacked")
            if (count := count - len(batch)) <= 0:
                break
    head.seek(0)
    return head


def _with_label_names(table: Table, metadata: dict[bytes, bytes]) -> Table:
    """A class label is stored as a number, which means nothing to a model. Its name gets a column too."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
    except (KeyError, TypeError, ValueError, AttributeError):
        return table
    for column, feature in features:
        is_label = isinstance(feature, dict) and isinstance(feature.get("names"), list)
        if is_label and column in table.columns and (added := f"{column}_name") not in table.columns:
            names = dict(enumerate(feature["names"]))
            table.columns.append(added)
            for row in table.rows:
                row[added] = names.get(row[column]) if isinstance(row[column], int) else None
    return table
