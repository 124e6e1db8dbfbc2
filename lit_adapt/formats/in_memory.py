"""Copies of in-memory data as files, which every reader, rank and batch job can open.

Arrow data keeps its schema, and so its `ClassLabel` names. Other data becomes JSON Lines, because a column of
a DataFrame or of a list of rows may mix types, which Arrow does not allow. Neither pandas nor `datasets` is
imported here: an instance of one of their classes implies that the caller has imported it.
"""

import dataclasses
import hashlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError, format_value
from lit_adapt.formats.arrow import check_unique_columns
from lit_adapt.formats.files import expand_user_path

IN_MEMORY_DIRECTORY = "in-memory"
"""The subdirectory of `cache_dir` for the copies."""

_ARROW_BATCH_ROWS = 1024
_DIGEST_LENGTH = 20
_MIN_TEXT_COUNT = 10
"""A shorter list of strings is always a list of paths, so that a mistyped path is reported."""
_PATH_SAMPLE_SIZE = 100
_PATH = re.compile(r"\w+://\S+|[!-~]+|.{0,300}(?:/\*.{0,100}|[^\s.]\.[A-Za-z][A-Za-z\d]{0,6})")
"""A URL, one ASCII word, a glob over a directory, or a name with a file suffix."""


def _is_instance(value: Any, module: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of `class_names` in `module`, without importing it."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], name) for name in class_names)
    )


def is_table(value: Any) -> bool:
    """Return whether `value` is a DataFrame, a `datasets.Dataset`, Arrow data or a mapping of columns."""
    return (
        isinstance(value, Mapping)
        or hasattr(value, "__arrow_c_stream__")
        or _is_instance(value, "pandas", "DataFrame", "Series")
        or _is_instance(value, "datasets", "Dataset", "IterableDataset", "Column")
    )


def is_in_memory_data(value: Any, data_dir: str = "") -> bool:
    """Return whether `value` holds rows or texts, as opposed to naming files or listing several data sets.

    Relative paths start at `data_dir`.
    """
    if is_table(value):
        return True
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(value[0], str):
        sample = value[:_PATH_SAMPLE_SIZE]
        path_count = sum(_is_path(candidate, data_dir) for candidate in sample)
        return len(value) >= _MIN_TEXT_COUNT and 2 * path_count < len(sample)
    if isinstance(value[0], list | tuple) and not hasattr(value[0], "_asdict"):
        # A row of cells, not a nested list of rows or of texts.
        return bool(value[0]) and isinstance(value[0][0], str) and not is_in_memory_data(value[0], data_dir)
    return isinstance(value[0], Mapping | tuple) or dataclasses.is_dataclass(value[0])


def _is_path(value: Any, data_dir: str) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    path = expand_user_path(data_dir) / expand_user_path(value)
    return bool(_PATH.fullmatch(value) or (value and os.path.exists(path)))


def save_data(data: Any, directory: Path, name: str, text_column: str = "text") -> Path:
    """Write `data` to `directory/DIGEST/NAME.SUFFIX`, unless it is there already, and return that path.

    Args:
        data: A value for which `is_in_memory_data` holds.
        directory: The parent of one subdirectory per distinct content.
        name: The name of `data` in error messages, such as its settings key.
        text_column: The column in which a row that is a bare string is stored.

    Raises:
        UserError: If `data` is not a table of rows.
    """
    if _is_instance(data, "datasets", "IterableDataset"):
        raise UserError(
            f"{name} is an IterableDataset, which may have no end. Give a Dataset, or list(dataset.take(N))."
        )
    is_arrow = _is_instance(data, "datasets", "Dataset") or _is_instance(
        data, "pyarrow", "Table", "RecordBatch"
    )
    file_name = re.sub(r"[^\w.-]", "_", name)[:100] + (".arrow" if is_arrow else ".jsonl")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory, ".partial")
        if is_arrow:
            _write_arrow(data, temporary_path)
        else:
            _write_json_lines(_iterate_rows(data, name), temporary_path, name, text_column)
        with temporary_path.open("rb") as file:
            path = directory / hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH] / file_name
        if not path.exists():  # replacing it would invalidate the digests that are cached for the file
            path.parent.mkdir(exist_ok=True)
            temporary_path.replace(path)
    path.parent.touch()  # the modification time identifies the latest version, and its age
    return path


@contextmanager
def open_as_path(data: Any, name: str) -> Iterator[Path]:
    """Yield `data` if it is a path, or else a temporary file with its rows. Errors call it `name`."""
    if isinstance(data, str | os.PathLike):
        yield expand_user_path(data)
        return
    with tempfile.TemporaryDirectory() as directory:
        yield save_data(data, Path(directory), name)


def _write_arrow(arrow_data: Any, path: Path) -> None:
    """Write the `datasets.Dataset`, Arrow table or record batch `arrow_data` to `path`, as an IPC stream."""
    import pyarrow.ipc

    if _is_instance(arrow_data, "datasets", "Dataset"):
        schema = arrow_data.features.arrow_schema
        # Unlike `Dataset.data`, iteration applies `select`, `shuffle` and `filter`.
        tables = arrow_data.with_format("arrow").iter(_ARROW_BATCH_ROWS)
    else:
        schema = arrow_data.schema
        tables = [arrow_data]
    with pyarrow.ipc.new_stream(str(path), schema) as writer:
        for table in tables:
            # A shuffled Dataset yields one chunk per row, and each chunk would have its own header.
            columns = pyarrow.table(table).select(schema.names).cast(schema).combine_chunks()
            writer.write_table(columns, max_chunksize=_ARROW_BATCH_ROWS)


def _iterate_rows(source: Any, name: str) -> Iterable[Any]:
    """Return the rows of the DataFrame, mapping of columns, Arrow stream or sequence `source`."""
    if _is_instance(source, "pandas", "DataFrame"):
        if index_names := [level for level in source.index.names if level and level not in source.columns]:
            source = source.reset_index(index_names)
        columns = list(map(str, source.columns))
        check_unique_columns(columns, name)
        return (dict(zip(columns, row, strict=True)) for row in source.itertuples(index=False, name=None))
    if isinstance(source, Mapping):
        return _transpose_columns(source, name)
    if hasattr(source, "__arrow_c_stream__") and not _is_instance(source, "pandas", "Series"):
        import pyarrow

        return (row for chunk in pyarrow.chunked_array(source).chunks for row in chunk.to_pylist())
    if not isinstance(source, Iterable):
        raise UserError(f"{name} cannot be {format_value(source)}. Give a path, a table or a list of rows.")
    return source


def _transpose_columns(columns: Mapping[Any, Any], name: str) -> Iterator[dict[str, Any]]:
    """Return the rows of `columns`, which maps each column's name to its values."""
    if any(_is_instance(column, "datasets", "Dataset", "IterableDataset") for column in columns.values()):
        raise UserError(
            f"{name} is a DatasetDict with the splits {format_value(list(columns))}. "
            f"Give one, as in dataset[{next(iter(columns))!r}]."
        )
    # `DataFrame.to_dict()` maps each row's index to its cell.
    column_values = [
        column.values() if isinstance(column, Mapping) else column for column in columns.values()
    ]
    are_sequences = all(
        hasattr(column, "__len__") and not isinstance(column, str) for column in column_values
    )
    if not are_sequences or len(set(map(len, column_values))) != 1:
        raise UserError(
            f"{name} cannot be {format_value(dict(columns))}. "
            "Give a path, a list of rows, or a dictionary of columns of equal length."
        )
    column_names = list(map(str, columns))
    return (dict(zip(column_names, row, strict=True)) for row in zip(*column_values, strict=True))


def _write_json_lines(rows: Iterable[Any], path: Path, name: str, text_column: str) -> None:
    """Write `rows` to `path`, so that row N, counted from 1, is line N."""
    encode_json = json.JSONEncoder(ensure_ascii=False, default=_convert_to_json).encode
    # A lone surrogate becomes a JSON escape, which the reader reports if its column is used.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row_number, row in enumerate(rows, start=1):
            try:
                file.write(encode_json(_convert_to_cells(row, text_column)) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"{name}, row {row_number}: {error}.") from None


def _convert_to_cells(row: Any, text_column: str) -> Mapping[str, Any]:
    """Return `row` by column name. Raise TypeError if its cells have no names."""
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "_asdict"):  # a named tuple
        return row._asdict()
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        return dataclasses.asdict(row)
    if not isinstance(row, list | tuple):
        return {text_column: row}
    if len(row) == 2 and isinstance(row[1], Mapping):  # spaCy's training pair
        return {text_column: row[0], **row[1]}
    raise TypeError(f'{format_value(row)} has no column names. Give dictionaries, as in {{"text": ...}}')


def _convert_to_json(value: Any) -> Any:
    """Return a JSON equivalent of `value`, whose type `json` does not support."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas
        return None
    if _is_instance(value, "numpy", "floating"):
        return float(str(value))  # the float32 0.1 is 0.1, as in a CSV file
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return str(value)
