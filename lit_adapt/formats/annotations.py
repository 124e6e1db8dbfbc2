"""Annotation metadata in the rows that Prodigy and Label Studio export."""

import json
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats.cells import find_columns

logger = logging.getLogger(__name__)

PRODIGY_ANSWER = "answer"
_PRODIGY_ANSWERS = ("accept", "reject", "ignore")
_LABEL_STUDIO_VALUE_KEYS = ("choices", "rating", "number")

Cells = dict[str, Any]


def _get_annotations(cells: Cells) -> list[Cells] | None:
    """Return the annotations of a Label Studio task that were not cancelled, or None for any other row."""
    annotations = cells.get("annotations")
    if not isinstance(cells.get("data"), dict) or not isinstance(annotations, list):
        return None
    if not all(
        isinstance(annotation, dict) and isinstance(annotation.get("result"), list)
        for annotation in annotations
    ):
        return None
    return [annotation for annotation in annotations if not annotation.get("was_cancelled")]


def _serialize_result(result: Cells) -> str:
    """Return a string that is equal for equal Label Studio results, whatever their ids and choice order."""
    value = result["value"]
    if isinstance(choices := value.get("choices"), list):
        value = sorted(map(str, choices))
    return json.dumps([result.get("from_name"), value], sort_keys=True, default=str)


def get_label_studio_results(cells: Cells) -> list[Cells] | None:
    """Return the `result` entries of the Label Studio task `cells`, or None for any other row.

    Raises ValueError if its annotators disagree and no annotation is marked as ground truth.
    """
    if (annotations := _get_annotations(cells)) is None:
        return None
    annotations = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
    results = [
        [
            entry
            for entry in annotation["result"]
            if isinstance(entry, dict) and isinstance(entry.get("value"), dict)
        ]
        for annotation in annotations
    ]
    if len({frozenset(map(_serialize_result, entries)) for entries in results}) > 1:
        raise ValueError("its annotations disagree. Keep one, or mark one as ground truth")
    return results[0] if results else []


def flatten_label_studio_task(cells: Cells, *, with_labels: bool) -> Cells:
    """Return a Label Studio task's `data` fields as columns, or `cells` itself for any other row.

    `with_labels` adds a column for each control, by its name. A single control is also named `label`.
    """
    if _get_annotations(cells) is None:
        return cells
    if not with_labels:
        return cells | cells["data"]
    results = get_label_studio_results(cells) or []
    controls = {
        str(result.get("from_name")): result["value"][key]
        for result in results
        for key in _LABEL_STUDIO_VALUE_KEYS
        if key in result["value"] and "start" not in result["value"]  # which would classify one span
    }
    if len(controls) == 1 or not results:
        controls["label"] = next(iter(controls.values()), [])
    return cells | cells["data"] | controls


def _find_rejected(rows: Sequence[tuple], column: str, *, is_label: bool) -> set[int]:
    """Return the indices of the `rows` that Prodigy's answer in `column` excludes.

    If the answer `is_label`, the task is binary, and only `ignore` excludes a row.
    """
    texts = (str(row[1].get(column) or "") for row in rows)
    answers = [unicodedata.normalize("NFKC", text).strip().casefold().removesuffix(".") for text in texts]
    excluded_answers = ("ignore",) if is_label else ("reject", "ignore")
    rejected_indices = {index for index, answer in enumerate(answers) if answer in excluded_answers}
    unknown_indices = [
        index for index, answer in enumerate(answers) if answer and answer not in _PRODIGY_ANSWERS
    ]
    if 2 * len(unknown_indices) > len(rows):  # a column of the same name from another source
        return set()
    if unknown_indices and rejected_indices:
        index = unknown_indices[0]
        raise UserError(
            f"Row {rows[index][0]} of a labelled file has {column}={answers[index][:40]!r}, where "
            "other rows have Prodigy's accept, reject or ignore. Correct it, or rename the column."
        )
    return rejected_indices


def skip_rejected[Row: tuple](rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
    """Yield the `rows`, each (line, cells, ...), except those that an annotator rejected or skipped.

    `columns` are the text and label columns, in which `reject` is an ordinary value.
    """
    rows = iter(rows)
    if (first_row := next(rows, None)) is None:
        return
    rows = chain([first_row], rows)
    names = list(first_row[1])
    rejected_indices = set[int]()
    is_label = bool(find_columns(PRODIGY_ANSWER, columns))
    if (answer_indices := find_columns(PRODIGY_ANSWER, names)) and (not is_label or "_task_hash" in names):
        rows = list(rows)
        rejected_indices = _find_rejected(rows, names[answer_indices[0]], is_label=is_label)
    skipped_count = 0
    for index, row in enumerate(rows):
        if index in rejected_indices or _get_annotations(row[1]) == []:
            skipped_count += 1
        else:
            yield row
    if skipped_count:
        logger.warning(f"Excluded {skipped_count:,} rows that an annotator rejected or skipped.")
