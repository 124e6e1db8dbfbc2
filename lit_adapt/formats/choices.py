"""Multiple-choice questions: C3's, DREAM's and RACE's JSON, and tables with a list or columns of options."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError, format_value
from lit_adapt.formats.arrow import read_arrow_rows
from lit_adapt.formats.cells import (
    Record,
    find_columns,
    format_column_names,
    format_scalar,
    normalize_column_name,
    parse_list_cell,
)
from lit_adapt.formats.files import list_files
from lit_adapt.formats.json_files import read_objects
from lit_adapt.formats.records import detect_format, format_location, read_records
from lit_adapt.formats.streams import is_valid_unicode

CHOICE_COLUMNS = ("passage", "question", "options")
ANSWER_FORMATS = ("text", "letter", "index", "number")
"""An answer is an option's text, its letter, or its position counted from 0 (`index`) or 1 (`number`)."""
OPTION_LETTERS = tuple(string.ascii_uppercase)
OPTION_SEPARATOR = "\n"
"""A question's options are joined into one text, so that every row has three texts, however many it has."""

_ALIASES = {
    "passage": ("context", "article", "dialogue", "paragraph", "story", "text"),
    "options": ("choices", "choice", "endings", "candidates"),
    "answer": ("label", "answerKey"),
}
_OPTION_COLUMN = re.compile(r"((?:option|opt|op|choice|answer|ending|sol)[ _-]?|(?!\d))([a-z]|\d\d?)")

type Cells = dict[str, Any]


def read_questions(
    path: Path, columns: Sequence[str], setting: str, answer_column: str | None = None
) -> Iterator[tuple[Path, Record]]:
    """Yield the file and the record of each question in `path`, a file or a directory of files.

    A record's values are the passage, the question, the joined options and, with `answer_column`, the answer.
    `columns`, the value of `setting`, name the first three. Raises UserError for an invalid question.
    """
    if len(columns) != len(CHOICE_COLUMNS):
        raise UserError(f"{setting} must name three columns: the passage, the question and the options.")
    for file in list_files(path) if detect_format(path) == "directory" else [path]:
        for line, row in _read_rows(file, columns[1], setting):
            location = ""
            try:
                for question_number, cells in enumerate(questions := _expand_questions(row), start=1):
                    location = f", question {question_number}" if len(questions) > 1 else ""
                    values = _extract_texts(cells, columns if cells is row else CHOICE_COLUMNS, setting)
                    if answer_column is not None:
                        answer = _get_cell(cells, answer_column if cells is row else "answer", "task.label=")
                        values += (normalize_option(_convert_to_text(answer, "the answer")),)
                    yield file, Record(line, cells, values)
            except ValueError as error:
                raise UserError(f"{format_location(file, line)}{location}: {error}.") from None


def read_choice_inputs(path: Path, columns: Sequence[str], setting: str) -> Iterator[Record]:
    """Return the records of `read_questions`, without answers."""
    return (record for _, record in read_questions(path, columns, setting))


def _read_rows(path: Path, question_column: str, setting: str) -> Iterator[tuple[int, Cells]]:
    file_format = detect_format(path, [question_column])
    if file_format in ("json", "arrow"):
        return read_objects(path) if file_format == "json" else read_arrow_rows(path)
    if file_format not in ("delimited", "workbook"):
        raise UserError(f"{path} has no questions. Give JSON, or a table with a column {question_column!r}.")
    return ((record.line, record.cells) for record in read_records(path, [question_column], setting))


def _expand_questions(row: Cells) -> list[Cells]:
    """Return a row for each of the `questions` about the passage of `row`, or else `row` itself."""
    if not isinstance(questions := row.get("questions"), list):
        return [row]
    shared_cells = {"id": row["id"]} if "id" in row else {}
    shared_cells["passage"] = _convert_passage(_get_cell(row, "passage", "that name"))
    if all(isinstance(question, dict) for question in questions):  # C3 and DREAM
        return [shared_cells | question for question in questions]
    columns = {"question": questions, "options": row.get("options")}  # RACE
    if "answers" in row:
        columns["answer"] = row["answers"]
    if not all(isinstance(values, list) and len(values) == len(questions) for values in columns.values()):
        raise ValueError("`options` and `answers` must each have one entry per item of `questions`")
    return [
        shared_cells | dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
    ]


def _find_name(cells: Cells, column: str) -> str | None:
    """Return the name in `cells` of `column`, or of one of its aliases."""
    names = list(cells)
    for candidate in (column, *_ALIASES.get(column, ())):
        if len(indices := find_columns(candidate, names)) > 1:
            raise ValueError(f"two columns are named {candidate!r}. Rename one")
        if indices:
            return names[indices[0]]
    return None


def _get_cell(cells: Cells, column: str, hint: str) -> Any:
    if (name := _find_name(cells, column)) is None:
        raise ValueError(
            f"there is no column {column!r}, only {format_column_names(list(cells))}. Name it with {hint}"
        )
    return cells[name]


def _extract_texts(cells: Cells, columns: Sequence[str], setting: str) -> tuple[str, ...]:
    """Return the passage, the question and the joined options in the `columns` of `cells`."""
    passage_column, question_column, options_column = columns
    hint = f"{setting}, whose first name may be empty if there is no passage"
    return normalize_question(
        _get_cell(cells, passage_column, hint) if passage_column else "",
        _get_cell(cells, question_column, setting),
        _get_options(cells, options_column, setting),
    )


def _get_options(cells: Cells, column: str, setting: str) -> Any:
    """Return the cell `column`, the cells that it matches as a glob, or those of a series of columns."""
    if (name := _find_name(cells, column)) is not None:
        return cells[name]
    values_by_name = {normalize_column_name(name): value for name, value in cells.items()}
    pattern = normalize_column_name(column)
    if values := [value for name, value in values_by_name.items() if fnmatchcase(name, pattern)]:
        return values
    suffixes_by_prefix = defaultdict(list)
    for match in filter(None, map(_OPTION_COLUMN.fullmatch, values_by_name)):
        suffixes_by_prefix[match[1]].append(match[2])
    series = [
        [prefix + suffix for suffix in sorted(suffixes, key=lambda suffix: (len(suffix), suffix))]
        for prefix, suffixes in suffixes_by_prefix.items()
        if len(suffixes) > 1 and _are_consecutive(suffixes)
    ]
    if column != "options" or len(series) != 1:
        return _get_cell(cells, column, f"{setting}, whose last name may be a glob such as option_*")
    return [values_by_name[name] for name in series[0]]


def _are_consecutive(suffixes: Sequence[str]) -> bool:
    """Return whether `suffixes` count from `a`, 0 or 1, in any order."""
    sequences = (string.ascii_lowercase, list(map(str, range(100))), list(map(str, range(1, 100))))
    return any(set(suffixes) == set(sequence[: len(suffixes)]) for sequence in sequences)


def normalize_question(passage: Any, question: Any, options: Any) -> tuple[str, str, str]:
    """Return `passage`, `question` and the joined `options` in NFC. Raise ValueError if one is invalid."""
    option_texts = [
        normalize_option(_convert_to_text(option, "an option")) for option in _list_options(options)
    ]
    while option_texts and not option_texts[-1]:  # a table's columns beyond this question's options
        option_texts.pop()
    if not 2 <= len(option_texts) <= len(OPTION_LETTERS):
        raise ValueError(
            f"a question needs 2 to {len(OPTION_LETTERS)} options, got {format_value(option_texts)}"
        )
    if "" in option_texts:
        letter = OPTION_LETTERS[option_texts.index("")]
        raise ValueError(f"option {letter} is empty, but a later one is not. Fill it in")
    passage = _convert_passage(passage)
    question = _convert_to_text(question, "the question")
    if not (passage or question):
        raise ValueError("the passage and the question are both empty. Fill one in or remove the row")
    return passage, question, OPTION_SEPARATOR.join(option_texts)


def normalize_option(text: str) -> str:
    """Return `text` with single spaces, so that it does not contain `OPTION_SEPARATOR`."""
    return " ".join(text.split())


def _list_options(options: Any) -> Sequence[Any]:
    if isinstance(options, str):
        is_list = options.lstrip().startswith(("[", "{", "array(")) and options.rstrip()[-1] in "]})"
        try:
            options = parse_list_cell(options) if is_list else options.split(OPTION_SEPARATOR)
        except ValueError:
            if OPTION_SEPARATOR not in options:
                raise
            options = options.split(OPTION_SEPARATOR)  # joined options that happen to be bracketed
    if isinstance(options, dict):  # ARC's lists of texts and labels, or texts by letter
        return options["text"] if isinstance(options.get("text"), list) else list(options.values())
    return options if isinstance(options, list | tuple) else [options]


def _convert_passage(passage: Any) -> str:
    """Return `passage`, which may be a list of dialogue turns or paragraphs, as one text."""
    turns = passage if isinstance(passage, list) else [passage]
    return "\n".join(_convert_to_text(turn, "the passage") for turn in turns)


def _convert_to_text(value: Any, noun: str) -> str:
    """Return the scalar `value` as text in NFC, which is empty if it is missing. Errors call it `noun`."""
    if isinstance(value, list | tuple | dict | bytes):
        raise ValueError(f"{noun} must be a text or a number, got {format_value(value)}")
    text = "" if value is None or value != value else format_scalar(value)
    if not is_valid_unicode(text):
        raise ValueError(f"{noun} contains a lone surrogate. Remove it")
    return unicodedata.normalize("NFC", text.strip())
