"""Streaming readers of Arrow data: Parquet files, IPC files, and directories from `Dataset.save_to_disk`."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

from lit_adapt.errors import UserError
from lit_adapt.formats.cells import find_columns, format_column_names
from lit_adapt.formats.files import list_dataset_shards
from lit_adapt.formats.streams import get_format_suffix, open_file

_BATCH_BYTES = 2**22
_MAX_BATCH_ROWS = 1024
_IPC_FILE_MAGIC = b"ARROW1"


def read_arrow_rows(
    path: Path, columns: Sequence[str] = (), optional_columns: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and the cells of each row of `path`, with `ClassLabel` names instead of ids.

    If the data has all `columns`, only those and any of `optional_columns` are read.
    """
    import pyarrow

    row_count = 0
    try:
        for shard in list_dataset_shards(path) if path.is_dir() else [path]:
            read_batches = (
                _read_parquet_batches if get_format_suffix(shard) == ".parquet" else _read_ipc_batches
            )
            with open_file(shard, "rb") as stream:
                for batch in read_batches(stream, path, columns, optional_columns):
                    for cells in iterate_batch_rows(batch):
                        row_count += 1
                        yield row_count, cells
    except (pyarrow.ArrowException, OSError, EOFError, ValueError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        raise UserError(
            f"Cannot read {path} after row {row_count}: {cause}. Check that the file is complete."
        ) from error


def _select_columns(
    path: Path, names: list[str], columns: Sequence[str], optional_columns: Sequence[str]
) -> list[str]:
    """Return those of the column `names` in `path` that `read_arrow_rows` has to read."""
    check_unique_columns(names, str(path))
    if not (columns and all(find_columns(column, names) for column in columns)):
        return names
    indices = {index for column in (*columns, *optional_columns) for index in find_columns(column, names)}
    return [names[index] for index in sorted(indices)]


def check_unique_columns(names: Sequence[str], location: str) -> None:
    """Raise UserError, naming `location`, if two of the column `names` are equal."""
    if len(set(names)) < len(names):
        raise UserError(
            f"{location} has two columns of one name, among {format_column_names(names)}. Rename one."
        )


def _read_parquet_batches(
    stream: IO[bytes], path: Path, columns: Sequence[str], optional_columns: Sequence[str]
) -> Iterator[Any]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False)
    schema = file.schema_arrow
    names = _select_columns(path, schema.names, columns, optional_columns)
    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        batch_size = _compute_batch_size(group.num_rows, group.total_byte_size)
        selection = None if names == schema.names else names
        for batch in file.iter_batches(batch_size, [group_index], selection, use_threads=False):
            yield batch.replace_schema_metadata(schema.metadata)


def _read_ipc_batches(
    stream: IO[bytes], path: Path, columns: Sequence[str], optional_columns: Sequence[str]
) -> Iterator[Any]:
    """Yield the record batches of `stream`, in the IPC file format (Feather) or the IPC stream format."""
    import pyarrow.ipc

    is_file_format = stream.read(len(_IPC_FILE_MAGIC)) == _IPC_FILE_MAGIC
    stream.seek(0)
    reader = pyarrow.ipc.open_file(stream) if is_file_format else pyarrow.ipc.open_stream(stream)
    names = _select_columns(path, reader.schema.names, columns, optional_columns)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader:
        selection = batch.select(names)
        selection.validate(full=True)  # the IPC reader does not check offsets, and invalid ones would crash
        yield selection


def _compute_batch_size(row_count: int, byte_count: int) -> int:
    """Return how many rows to convert at a time, if `row_count` rows have `byte_count` bytes."""
    return min(_MAX_BATCH_ROWS, 1 + row_count * _BATCH_BYTES // max(1, byte_count))


def iterate_batch_rows(batch: Any) -> Iterator[dict[str, Any]]:
    """Return the rows of the Arrow record `batch` as dicts, with `ClassLabel` names instead of ids."""
    features = _read_label_features(batch.schema.metadata or {})
    batch = _cast_nanoseconds(batch)
    batch_size = _compute_batch_size(batch.num_rows, batch.nbytes)
    rows = chain.from_iterable(
        batch.slice(offset, batch_size).to_pylist() for offset in range(0, batch.num_rows, batch_size)
    )
    return (_decode_labels(cells, features) for cells in rows) if features else rows


def _read_label_features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """Return the features with a `ClassLabel` that the `datasets` library recorded in `metadata`."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if "ClassLabel" in json.dumps(feature)}
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        return {}


def _decode_labels(value: Any, feature: Any) -> Any:
    """Return `value` with each id replaced by its name, wherever `feature` declares a `ClassLabel`."""
    if isinstance(feature, list) and feature:
        return _decode_labels(value, feature[0])
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_decode_labels(nested_value, feature) for nested_value in value]
    if isinstance(feature.get("_type"), str) and "feature" in feature:  # a List or a Sequence
        return _decode_labels(value, feature["feature"])
    if isinstance(value, dict):
        return {key: _decode_labels(nested_value, feature.get(key)) for key, nested_value in value.items()}
    if (
        feature.get("_type") == "ClassLabel"
        and isinstance(names := feature.get("names"), list)
        and type(value) is int
    ):
        return names[value] if 0 <= value < len(names) else None  # -1 denotes an unlabelled row
    return value


def _cast_nanoseconds(batch: Any) -> Any:
    """Return `batch` with nanosecond times cast to strings, because `datetime` cannot represent them."""
    for index, field in enumerate(batch.schema):
        if "[ns" in str(field.type):
            batch = batch.set_column(
                index, field.name, batch.column(index).cast(_replace_nanoseconds(field.type))
            )
    return batch


def _replace_nanoseconds(data_type: Any) -> Any:
    """Return the Arrow `data_type` with strings instead of nanosecond times, at any depth."""
    import pyarrow

    if pyarrow.types.is_struct(data_type):
        return pyarrow.struct([(field.name, _replace_nanoseconds(field.type)) for field in data_type])
    if pyarrow.types.is_map(data_type):
        return pyarrow.map_(*map(_replace_nanoseconds, (data_type.key_type, data_type.item_type)))
    if pyarrow.types.is_nested(data_type):
        return pyarrow.large_list(_replace_nanoseconds(data_type.value_type))
    return pyarrow.string() if getattr(data_type, "unit", None) == "ns" else data_type
