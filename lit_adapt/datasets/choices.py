"""Reading multiple-choice questions as a split. A row's label is the letter of its correct option."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lit_adapt.datasets.split import Split
from lit_adapt.datasets.targets import canonicalize_label
from lit_adapt.errors import UserError, format_value
from lit_adapt.formats.choices import (
    ANSWER_FORMATS,
    OPTION_LETTERS,
    OPTION_SEPARATOR,
    read_choice_inputs,
    read_questions,
)
from lit_adapt.formats.in_memory import save_data
from lit_adapt.formats.records import detect_format, format_location

_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")


def read_choice_split(
    path: Path, columns: Sequence[str], answer_column: str, answer_format: str | None = None
) -> Split:
    """Read the questions in `path`, whose `columns` are the passage, the question and the options.

    Without `answer_format`, the file must fit exactly one, or several that select the same options.
    """
    questions = list(read_questions(path, columns, "task.text=", answer_column))
    if not questions:
        raise UserError(f"{path} is empty: it has no questions. Give a file with questions and answers.")
    indices_by_format = {
        name: [_find_option(record.values[3], record.values[2], name) for _, record in questions]
        for name in ([answer_format] if answer_format else ANSWER_FORMATS)
    }
    best_format = min(indices_by_format, key=lambda name: indices_by_format[name].count(-1))
    indices = indices_by_format[best_format]
    if -1 in indices:
        file, record = questions[indices.index(-1)]
        *_, options, answer = record.values
        raise UserError(
            f"{format_location(file, record.line)}: the answer {format_value(answer)} is not the "
            f"{best_format} of one of the options {format_value(options.split(OPTION_SEPARATOR))}. "
            "Correct it, or check task.label= and task.answer_format=."
        )
    for name, alternative_indices in indices_by_format.items():
        if -1 not in alternative_indices and alternative_indices != indices:
            raise UserError(
                f"{path}: each answer could be an option's {best_format} or its {name}. "
                "Set task.answer_format to text, letter, index (from 0) or number (from 1)."
            )
    return Split(
        path,
        texts=[record.values[:3] for _, record in questions],
        labels=[OPTION_LETTERS[index] for index in indices],
        line_numbers=[record.line for _, record in questions],
        type="multiple_choice",
    )


def _find_option(answer: str, joined_options: str, answer_format: str) -> int:
    """Return the index of the option that `answer` denotes in `answer_format`, or -1."""
    options = joined_options.split(OPTION_SEPARATOR)
    if answer_format == "text":
        return options.index(answer) if answer in options else -1
    if answer_format == "letter":
        match = _LETTER.fullmatch(answer)
        index = OPTION_LETTERS.index(match[1].upper()) if match else -1
    else:
        digits = canonicalize_label(answer)
        index = int(digits) - (answer_format == "number") if digits.isdecimal() and len(digits) < 4 else -1
    return index if 0 <= index < len(options) else -1


def count_options(row: Sequence[str]) -> int:
    """Return the number of options of the question `row`."""
    return row[2].count(OPTION_SEPARATOR) + 1


def list_option_letters(splits: Iterable[Split]) -> list[str]:
    """Return one letter per option, up to the maximum option count in `splits`."""
    return list(OPTION_LETTERS[: max(count_options(row) for split in splits for row in split.texts)])


def flatten_questions(path: Path, columns: Sequence[str], directory: Path) -> Path:
    """Return a copy in `directory` of the questions in `path`, with one text in each of `columns`.

    A corpus can read that copy as any table. Plain text has no questions, and `path` itself is returned.
    """
    if detect_format(path, columns[1:2]) == "plain":
        return path
    records = read_choice_inputs(path, columns, "task.text=")
    return save_data(
        (dict(zip(columns, record.values, strict=True)) for record in records), directory, path.stem
    )
