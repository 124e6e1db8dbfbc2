"""Streaming prediction for a file or any other records, in bounded memory."""

import logging
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from lit_adapt.config.schema import Config
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import UserError
from lit_adapt.formats.cells import Record
from lit_adapt.formats.downloads import resolve_local_path
from lit_adapt.formats.files import list_files, require_path
from lit_adapt.formats.spans.files import get_input_reader
from lit_adapt.formats.streams import get_format_suffix
from lit_adapt.formats.workbooks import check_row_fits
from lit_adapt.formats.writing import check_output, is_workbook, write_json_lines, write_rows
from lit_adapt.predictors.base import Example, LabelPredictor, Predictor, Row
from lit_adapt.predictors.layout import read_metadata
from lit_adapt.predictors.loading import load_predictor
from lit_adapt.progress import create_progress_bar
from lit_adapt.storage.output_file import check_replaceable, replace_output_file
from lit_adapt.storage.transaction import recover_export

logger = logging.getLogger(__name__)

_ROW_CHUNK_SIZE = 512
_CHARACTER_CHUNK_SIZE = 2_000_000

RowPredictor = Callable[[list[Example]], list[Row]]
"""Maps examples to their output columns, as `Predictor.predict_rows` does."""


def predict_file(
    model_directory: Path,
    file: str,
    output_path: Path | None,
    text_columns: list[str] | None,
    trainer: TrainerConfig,
    entity_types: Mapping[str, str | None] | None = None,
    *,
    with_probabilities: bool = False,
    overwrite: bool = False,
) -> None:
    """Write each row of `file` with its prediction to `output_path`, or to standard output.

    `entity_types` is the argument of `Predictor.ask_for`. `with_probabilities` adds every label's
    probability. Without `overwrite`, `output_path` may exist only as an unedited earlier output.
    """
    recover_export(model_directory)
    metadata = read_metadata(model_directory)
    input_path = require_path(resolve_local_path(file, Path(Config.cache_dir), refresh=True), "FILE")
    text_columns = text_columns or metadata["text"] or ["text"]
    read_records = get_input_reader(metadata.get("type"))
    if output_path is not None:
        check_output(output_path, [input_path, *list_files(model_directory)])
        check_replaceable(output_path, overwrite=overwrite)
    # A first pass finds an invalid last row before the model has processed all the others.
    row_count = 0
    input_columns: dict[str, None] = {}
    for record in read_records(input_path, text_columns, "--text"):
        row_count += 1
        input_columns |= dict.fromkeys(record.cells)
        if output_path and is_workbook(output_path):
            check_row_fits(row_count, list(record.cells.values()))
    if not row_count:
        raise UserError(f"{input_path} is empty. Specify a file with at least one text.")

    predictor = load_predictor(model_directory, trainer)
    if entity_types:
        predictor.ask_for(entity_types)
    predict_rows: RowPredictor = predictor.predict_rows
    if with_probabilities:
        is_table = output_path is not None and "json" not in get_format_suffix(output_path)
        predict_rows = _add_probabilities(predictor, as_columns=is_table)
    records = read_records(input_path, text_columns, "--text")
    rows = predict_records(predict_rows, records, row_count, input_columns)
    if output_path is None:
        write_json_lines(sys.stdout, rows)
    else:
        with replace_output_file(output_path, overwrite=overwrite) as staged_path:
            write_rows(staged_path, rows, input_columns)
    if predictor.num_truncated:
        logger.info(f"{predictor.num_truncated:,} of {row_count:,} texts were truncated, as in training.")


def predict_records(
    predict_rows: RowPredictor, records: Iterable[Record], row_count: int, input_columns: Collection[str]
) -> Iterator[Row]:
    """Yield the cells of each of `records`, in order, followed by the output columns of `predict_rows`.

    One of `input_columns` that has the name of an output column is renamed to `input_NAME`.
    """
    with create_progress_bar("predict", row_count, "rows", delay=2) as progress_bar:
        for chunk in _chunk_records(records):
            for record, outputs in zip(chunk, predict_rows([record.values for record in chunk]), strict=True):
                missing_names = [
                    name for name in outputs if name in input_columns and name not in record.cells
                ]
                cells = record.cells | dict.fromkeys(missing_names)
                yield {
                    _rename_column(name, outputs, input_columns): cell for name, cell in cells.items()
                } | outputs
            progress_bar.update(len(chunk))


def _add_probabilities(predictor: Predictor, *, as_columns: bool) -> RowPredictor:
    """Return `predictor.predict_rows` with `probabilities`, or with `as_columns` one column per label."""
    predictor.predict_proba([])  # raises for a task type that has no probabilities
    assert isinstance(predictor, LabelPredictor)

    def predict_rows(examples: list[Example]) -> list[Row]:
        rows = predictor.format_rows(predictor.predict_logits(examples), with_probabilities=True)
        for row in rows if as_columns else ():
            row |= {
                f"probability_{label}": probability for label, probability in row.pop("probabilities").items()
            }
        return rows

    return predict_rows


def _chunk_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk = []
    character_count = 0
    for record in records:
        chunk.append(record)
        character_count += sum(map(len, record.values))
        if character_count > _CHARACTER_CHUNK_SIZE or len(chunk) == _ROW_CHUNK_SIZE:
            yield chunk
            chunk = []
            character_count = 0
    if chunk:
        yield chunk


def _rename_column(name: str, reserved_names: Collection[str], input_columns: Collection[str]) -> str:
    """If `name` is reserved, return it with enough `input_` prefixes to differ from all `input_columns`."""
    return _rename_column(f"input_{name}", input_columns, input_columns) if name in reserved_names else name
