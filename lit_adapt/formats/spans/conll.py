"""Token-per-line files: CoNLL's variants, and tables with one token in each row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, dropwhile
from pathlib import Path
from typing import NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats.cells import normalize_column_name
from lit_adapt.formats.spans.conll_layout import (
    Layout,
    Line,
    detect_layout,
    read_line_blocks,
    score_tag_column,
)
from lit_adapt.formats.spans.records import Range
from lit_adapt.formats.spans.tags import OUTSIDE_TAGS, join_tokens, parse_tag
from lit_adapt.formats.streams import read_lines


class Sentence(NamedTuple):
    """A sentence of a token-per-line file."""

    text: str
    token_ranges: list[Range]
    line_numbers: list[int]
    """The line number of each token."""
    columns: Mapping[str, Sequence[str]]
    """The values that may be tags, by column name."""


def read_sentences(path: Path, text_column: str = "text") -> Iterator[Sentence]:
    """Yield the sentences of `path`. `text_column` names the tokens' column, or gives its position."""
    layout, sample = detect_layout(path, text_column)
    if layout.token_column >= len(layout.names):
        raise UserError(f"{path} has {len(layout.names)} columns, so none at position {text_column}.")
    last_column_values = {cells[-1] for cells in sample}
    blocks = (
        _align_cells(path, _drop_headings(block, layout, last_column_values), layout)
        for block in read_line_blocks(read_lines(path), layout.delimiter)
    )
    for lines in [chain.from_iterable(blocks)] if layout.ignores_blank_lines else blocks:
        for sentence in _split_sentences(path, lines, layout):
            column_values = list(zip(*(line.cells for line in sentence), strict=True))
            columns = {
                key: column_values[index]
                for index, name in enumerate(layout.names)
                for key in (str(index), name)
                if index != layout.token_column
            }
            yield Sentence(
                *join_tokens(column_values[layout.token_column]),
                [line.line_number for line in sentence],
                columns,
            )


def _drop_headings(block: list[Line], layout: Layout, last_column_values: set[str]) -> list[Line]:
    """Return `block` without its leading comments, and without the header."""
    lines = dropwhile(lambda line: _is_comment(line.cells, len(layout.names), last_column_values), block)
    return [line for line in lines if line.cells != layout.names]


def _is_comment(cells: list[str], width: int, last_column_values: set[str]) -> bool:
    """Return whether `cells` are a comment, as opposed to a hashtag or the token `#` with its tags."""
    if not cells[0].startswith("#"):
        return False
    is_separate = cells[0].strip("#") == "" or " " in cells[0]
    has_tag = cells[-1] in last_column_values or any(parse_tag(cell, "B-PER") for cell in cells[1:])
    return (
        (len(cells) != width or not has_tag)
        if is_separate
        else len(cells) < width or (len(cells) > width and not has_tag)
    )


def _align_cells(path: Path, lines: list[Line], layout: Layout) -> Iterator[Line]:
    """Yield `lines` with one cell for each column.

    Extra cells are comments in a delimited line, and otherwise the rest of a token that has spaces.
    """
    width = len(layout.names)
    column = layout.token_column
    are_all_wider = len(lines) > 1 and all(len(line.cells) > width for line in lines)
    for line in lines:
        is_indented = len(line.cells) > width and not (line.is_delimited or line.cells[0])
        cells = line.cells[1:] if is_indented else line.cells
        stop = column + 1 + (0 if line.is_delimited else len(cells) - width)
        extra_cells = cells[width:] if line.is_delimited else cells[column + 1 : stop]
        is_ambiguous = any(
            score_tag_column([cell]) for cell in extra_cells if line.is_delimited or len(cell) > 1
        )
        if len(cells) < width or is_ambiguous or (extra_cells and are_all_wider and not line.is_delimited):
            raise UserError(
                f"{path}, line {line.line_number}: {' '.join(cells)[:60]!r} is not a token and a tag "
                f"in {width} columns. Write the token, and O or a tag such as B-person, in the same columns "
                "throughout."
            )
        yield line._replace(cells=[*cells[:column], " ".join(cells[column:stop]), *cells[stop:]][:width])


def _split_sentences(path: Path, lines: Iterable[Line], layout: Layout) -> Iterator[list[Line]]:
    """Yield the sentences in `lines` of `path`, as the id and index columns of `layout` delimit them."""
    sentence: list[Line] = []
    for line in lines:
        # Otherwise a missing or mistyped id would split its sentence in two.
        for sentence_id in (line.cells[column] for column in layout.id_columns):
            if not (sentence_id or sentence) or (
                sentence_id
                and layout.has_numeric_ids
                and not (sentence_id.isascii() and sentence_id.isdecimal())
            ):
                raise UserError(
                    f"{path}, line {line.line_number}: {sentence_id[:40]!r} is not a sentence id. Correct it."
                )
        if sentence and _is_sentence_start(line.cells, sentence, layout):
            yield sentence
            sentence = []
        sentence.append(line)
    if sentence:
        yield sentence


def _is_sentence_start(cells: list[str], sentence: list[Line], layout: Layout) -> bool:
    """Return whether the line `cells` starts a new sentence after `sentence`."""
    if layout.index_column is not None:
        previous_index, current_index = (
            row[layout.index_column].zfill(20) for row in (sentence[-1].cells, cells)
        )
        if current_index <= previous_index:
            return True
    return any(cells[column] not in ("", sentence[0].cells[column]) for column in layout.id_columns)


def select_tags(path: Path, sentences: Sequence[Sentence], label: str, setting: str) -> list[Sequence[str]]:
    """Return each sentence's tags from the column that `label` names, or else from the only tag column."""
    names = list(dict.fromkeys(name for sentence in sentences for name in sentence.columns))

    def get_tags(name: str) -> list[Sequence[str]]:
        return [sentence.columns.get(name) or ["O"] * len(sentence.line_numbers) for sentence in sentences]

    columns = {name: [tag for tags in get_tags(name) for tag in tags] for name in names}
    if matches := [name for name in names if normalize_column_name(name) == normalize_column_name(label)]:
        return get_tags(matches[0])
    if label.isdecimal():
        raise UserError(f"{path} has no tag column {label}; it has {', '.join(names)}. Change {setting}.")
    scores = {name: score_tag_column(tags) for name, tags in columns.items()}
    max_score = max(scores.values(), default=0)
    candidates = [name for name in names if scores[name] == max_score]
    if max_score and all(columns[name] == columns[candidates[0]] for name in candidates):
        return get_tags(candidates[0])
    examples = ", ".join(
        f"{name} ({next((tag for tag in columns[name] if tag not in OUTSIDE_TAGS), 'O')[:30]})"
        for name in candidates[:10]
    )
    raise UserError(
        f"{path} has {'several columns' if max_score else 'no column'} of entity tags. Name one with "
        f"{setting}=N, by its 0-based position or its name: {examples}."
    )
