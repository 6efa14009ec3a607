"""Parquet. Its size once unpacked is checked before any row is built."""

import base64
import datetime
import math
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollouts.chat.json_values import read_json
from rollouts.prompts.templates import TOOLS_COLUMN
from webapp.tables.table import (
    MAX_BYTES,
    MAX_DEPTH,
    Row,
    Table,
    check_size,
    first_repeated,
    invalid,
    quoted,
    too_deep,
    too_many_bytes,
)


def read_parquet(content: bytes) -> Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        columns = file.schema_arrow.names
        check_size(rows=file.metadata.num_rows, columns=len(columns))
        _check_schema(file.schema_arrow)
        stated_values = _check_unpacked_size(content, file)
        rows: list[Row] = []
        unpacked = 0
        for batch in file.iter_batches(batch_size=4096, use_threads=False):
            # A footer can understate it. In memory a value may take up to 32 bytes beside its text.
            if (unpacked := unpacked + batch.nbytes) > MAX_BYTES + 32 * stated_values:
                raise too_many_bytes(" once unpacked")
            values = [_column_values(name, batch[name]) for name in columns]
            rows.extend(dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))
    except MemoryError:  # pyarrow's own is an ArrowException too.
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if "too deeply nested" in str(error):
            raise too_deep("the schema") from None
        raise invalid(f"the Parquet file is damaged or cut short: {error}") from None
    return Table(columns, rows)


def _check_schema(schema: pa.Schema) -> None:
    if (repeated := first_repeated(schema.names)) is not None:
        raise invalid(f"two columns are named {quoted(repeated)}. Rename one of them")
    for field in schema:
        if _depth(field.type) >= MAX_DEPTH:
            raise too_deep(f"column {quoted(field.name)}")


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _check_unpacked_size(content: bytes, file: pq.ParquetFile) -> int:
    """The number of values, by the footer."""
    chunks = [
        (group, column, file.metadata.row_group(group).column(column))
        for group in range(file.num_row_groups)
        for column in range(file.metadata.num_columns)
    ]
    values = sum(chunk.num_values for _, _, chunk in chunks)
    check_size(
        values=values,
        characters=sum(chunk.num_values * len(chunk.path_in_schema) for _, _, chunk in chunks),
    )
    size = sum(
        max(chunk.total_uncompressed_size, chunk.num_values * file.schema.column(column).length)
        for _, column, chunk in chunks
    )
    # The footer counts repeated text only once, so text is measured too.
    for group, column, chunk in chunks:
        if chunk.physical_type == "BYTE_ARRAY" and size <= MAX_BYTES:
            text = _measure_text(content, file.metadata, group, column)
            size += max(0, text - chunk.total_uncompressed_size)
    if size > MAX_BYTES:
        raise too_many_bytes(" once unpacked")
    return int(values)


def _measure_text(content: bytes, metadata: pq.FileMetaData, group: int, column: int) -> int:
    """The full size of a column's text in one row group, found without holding all of it in memory."""
    chunk = metadata.row_group(group).column(column)
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        # Values share prefixes, and none is longer than the whole chunk.
        as_dictionary, batch_rows = [], MAX_BYTES // 4 // (chunk.total_uncompressed_size + 1)
    elif chunk.has_dictionary_page:
        as_dictionary, batch_rows = [column], metadata.row_group(group).num_rows
    else:
        return 0
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(content), metadata=metadata, read_dictionary=as_dictionary)
    size = 0
    for batch in reader.iter_batches(max(1, batch_rows), [group], column_indices=[column]):
        size += _text_bytes(batch.column(0))
        if size > MAX_BYTES:
            break
    return size


def _text_bytes(array: pa.Array) -> int:
    """The size that the values in `array` would have with every repeat written out."""
    if isinstance(array, pa.DictionaryArray):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if array.type.num_fields else int(array.nbytes)


def _column_values(name: str, array: pa.Array) -> list[Any]:
    try:
        if (kind := _without_nanoseconds(array.type)) != array.type:
            array = array.cast(kind, safe=False)
        values = [_json_value(value) for value in array.to_pylist(maps_as_pydicts="strict")]
        values = [_without_nulls(value) for value in values] if name == TOOLS_COLUMN else values
        if name.casefold() in (TOOLS_COLUMN, "messages"):
            return [_with_json_read(value, array.type) for value in values]
        return values
    except (ValueError, OverflowError, KeyError, TypeError) as error:
        raise invalid(f"column {quoted(name)}: a value cannot be read: {error}") from None


def _with_json_read(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores objects whose keys differ, such as tools' schemas, in Arrow's JSON type."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return read_json(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _with_json_read(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_read(item, kind.value_type) for item in value]
    return value


def _without_nulls(value: Any) -> Any:
    """A Parquet column has one type, so each tool's schema was given every other's parameters, as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _without_nanoseconds(kind: pa.DataType) -> pa.DataType:
    """Python's times stop at microseconds, and pyarrow refuses to round them."""
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    if pa.types.is_time64(kind):
        return pa.time64("us")
    if pa.types.is_duration(kind) and kind.unit == "ns":
        return pa.duration("us")
    fields = [kind.field(index) for index in range(kind.num_fields)]
    changed = [field.with_type(_without_nanoseconds(field.type)) for field in fields]
    if changed == fields:
        return kind
    if pa.types.is_map(kind):
        return pa.map_(*changed[0].type)
    return pa.struct(changed) if pa.types.is_struct(kind) else pa.large_list(changed[0])


def _json_value(value: Any) -> Any:
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case list() | tuple():
            return [_json_value(item) for item in value]
        case dict():
            return {str(_json_value(key)): _json_value(item) for key, item in value.items()}
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case Decimal():
            return format(value, "f")  # Text, since a float would lose digits.
        case bytes():
            return _bytes_as_text(value)
        case _:
            return str(value)


def _bytes_as_text(value: bytes) -> str:
    """Some writers store text as plain bytes. Other bytes become a URL that says how they are encoded."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return "data:application/octet-stream;base64," + base64.b64encode(value).decode()
