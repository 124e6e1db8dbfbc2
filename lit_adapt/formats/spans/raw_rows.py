"""The raw rows of a span file: sentences of a token-per-line file, or objects of any other format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats.arrow import read_arrow_rows
from lit_adapt.formats.json_files import read_objects
from lit_adapt.formats.records import detect_format, format_location, read_records
from lit_adapt.formats.spans.conll import Sentence, read_sentences
from lit_adapt.formats.spans.conll_layout import is_conll
from lit_adapt.formats.spans.conllu import detect_conllu_fields, read_conllu
from lit_adapt.formats.spans.fields import get_field, get_list, get_text

LocationFormatter = Callable[[int], str]
"""Formats a row's number as its location in the file."""


@contextmanager
def add_location(format_row_location: LocationFormatter, line_number: int) -> Iterator[None]:
    """Convert a parsing error to a UserError that starts with `format_row_location(line_number)`."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise UserError(f"{format_row_location(line_number)}: {str(error).removesuffix('.')}.") from error


def open_sentences(
    path: Path, columns: Sequence[str], *, is_labelled: bool = False
) -> Iterator[Sentence] | None:
    """Return the sentences of a token-per-line file, or None for another format."""
    if detect_format(path) not in ("plain", "delimited"):
        return None
    if fields := detect_conllu_fields(path):
        return read_conllu(path, fields)
    # Labelled plain text must be token-per-line, and the reader names its first malformed line.
    if is_conll(path) or (is_labelled and detect_format(path, columns) == "plain" and len(columns) == 1):
        return read_sentences(path, columns[0] if columns else "text")
    return None


def is_squad(cells: dict[str, Any]) -> bool:
    """Return whether `cells` is the top-level object of a SQuAD file."""
    articles = cells.get("data")
    return isinstance(articles, list) and any(
        isinstance(article, dict) and "paragraphs" in article for article in articles
    )


def _read_keyed_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the rows of a JSON or Parquet file, and nothing for another format."""
    if (file_format := detect_format(path)) in ("json", "arrow"):
        yield from read_objects(path) if file_format == "json" else read_arrow_rows(path)


def read_first_row(path: Path) -> dict[str, Any]:
    """Return the first row of the JSON or Parquet file `path`, or no cells for another format."""
    return next(_read_keyed_rows(path), (0, {}))[1]


def format_object_location(path: Path, line_number: int) -> str:
    """Return the location in `path` of the row for which `read_span_objects` yields `line_number`."""
    return (
        f"{path}, row {line_number}" if is_squad(read_first_row(path)) else format_location(path, line_number)
    )


def read_span_objects(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and cells. Each question of a SQuAD file is a row."""
    if (file_format := detect_format(path, columns)) in ("json", "arrow"):
        question_counter = count(1)
        for line_number, cells in _read_keyed_rows(path):
            if not is_squad(cells):
                yield line_number, cells
                continue
            with add_location(lambda _: f"{path}, as SQuAD", line_number):
                questions = list(_get_questions(cells))
            yield from ((next(question_counter), question) for question in questions)
    elif file_format == "directory":
        raise UserError(f"{path} is a directory. Name a file in it.")
    else:
        yield from (record[:2] for record in read_records(path, select_columns(path, columns), "task.text="))


def select_columns(path: Path, columns: Sequence[str]) -> Sequence[str]:
    """Return the columns by which to find a table's header. The default, `text`, has alternatives."""
    if list(columns) == ["text"]:
        for candidate in (["context", "question"], ["text"], ["tokens"], ["words"], ["sentence"]):
            with suppress(UserError):
                if next(read_records(path, candidate, ""), None):
                    return candidate
    return columns


def read_squad_contexts(path: Path) -> list[str]:
    """Return the distinct contexts of the SQuAD file `path`, with those that have no question."""
    with add_location(lambda _: f"{path}, as SQuAD", 0):
        paragraphs = (
            raw_paragraph
            for _, content in _read_keyed_rows(path)
            for raw_paragraph in _get_paragraphs(content)
        )
        return list(dict.fromkeys(get_text(paragraph, "context") for paragraph in paragraphs))


def _get_paragraphs(content: Any) -> Iterator[Any]:
    for article in get_list(content, "data"):
        yield from get_list(article, "paragraphs")


def _get_questions(content: Any) -> Iterator[dict[str, Any]]:
    for paragraph in _get_paragraphs(content):
        context = get_text(paragraph, "context")
        for question in get_list(paragraph, "qas"):
            yield {"question": get_field(question, "question"), "context": context} | question
