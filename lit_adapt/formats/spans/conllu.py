"""CoNLL-U and CoNLL-U Plus, parsed by the `conllu` library. Entity tags are in MISC or in a column."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats.spans.conll import Sentence
from lit_adapt.formats.spans.tags import align_tokens, join_tokens, parse_tag
from lit_adapt.formats.streams import read_lines

_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COLUMNS_COMMENT = "# global.columns ="
_FIRST_TOKEN = re.compile(r"1(-\d+)?\t([^\t]+\t){5}(\d+|_)(\t[^\t]+){3}")
_LINE_SAMPLE_SIZE = 100


def detect_conllu_fields(path: Path) -> Sequence[str] | None:
    """Return the names of the columns of `path`, or None if it is not CoNLL-U."""
    for line in islice(read_lines(path), _LINE_SAMPLE_SIZE):
        if line.startswith(_COLUMNS_COMMENT):
            fields = line.removeprefix(_COLUMNS_COMMENT).lower().split()
            return fields if "form" in fields else None
        if line.strip() and not line.startswith("#"):
            extra_fields = map(str, range(len(_FIELDS), line.rstrip().count("\t") + 1))
            return [*_FIELDS, *extra_fields] if _FIRST_TOKEN.match(line) else None
    return None


def read_conllu(path: Path, fields: Sequence[str]) -> Iterator[Sentence]:
    """Yield the sentences of `path`, whose columns are `fields`."""
    import conllu.exceptions
    import conllu.parser

    identity_parsers: dict[str, Any] = dict.fromkeys(
        ("xpos", "feats", "head", "deps"), lambda cells, index: cells[index]
    )
    lines = enumerate((line.lstrip("\ufeff") for line in read_lines(path)), start=1)
    for is_sentence, group in groupby(lines, key=lambda numbered_line: bool(numbered_line[1].strip())):
        block = dict(group)
        line_numbers = [
            line_number
            for line_number, line in block.items()
            if is_sentence and not line.lstrip().startswith("#")
        ]
        if not line_numbers:
            continue
        try:
            tokens = conllu.parser.parse_token_and_metadata("".join(block.values()), fields, identity_parsers)
            if any(len(token) < len(fields) for token in tokens):
                raise ValueError(f"a line has fewer than {len(fields)} columns")
            yield _build_sentence(tokens, line_numbers, fields)
        except (conllu.exceptions.ParseException, ValueError) as error:
            raise UserError(
                f"{path}, sentence at line {line_numbers[0]}: not valid CoNLL-U ({error})."
            ) from error


def _build_sentence(tokens: Any, line_numbers: list[int], fields: Sequence[str]) -> Sentence:
    """Return the sentence as written. A word's range is in its multiword token, as `de` is in `del`."""
    surface_tokens: list[tuple[Any, list[int]]] = []
    last_id = 0
    for index, token in enumerate(tokens):
        token_id = token.get("id") or last_id + 1
        if isinstance(token_id, int) and token_id <= last_id and surface_tokens:
            surface_tokens[-1][1].append(index)
        elif isinstance(token_id, int):
            surface_tokens.append((token, [index]))
        elif token_id[1] == "-":  # otherwise an empty node, which is not in the text
            surface_tokens.append((token, []))
            last_id = token_id[2]
    forms = [token["form"] for token, _ in surface_tokens]
    is_joined = [(token.get("misc") or {}).get("SpaceAfter") == "No" for token, _ in surface_tokens]
    spaced_text = "".join(
        form + " " * (not joined) for form, joined in zip(forms, is_joined, strict=True)
    ).strip()
    text = tokens.metadata.get("text") or ""
    if not (ranges := align_tokens(text, forms)):
        text, ranges = (
            (spaced_text, align_tokens(spaced_text, forms) or []) if any(is_joined) else join_tokens(forms)
        )
    word_ranges = []
    for (start, end), (_, indices) in zip(ranges, surface_tokens, strict=True):
        inner_ranges = align_tokens(text[start:end], [tokens[index]["form"] for index in indices])
        word_ranges += (
            [(start + inner_start, start + inner_end) for inner_start, inner_end in inner_ranges]
            if inner_ranges
            else [(start, end)] * len(indices)
        )
    word_indices = [index for _, indices in surface_tokens for index in indices]
    columns = _collect_columns([tokens[index] for index in word_indices], fields)
    return Sentence(text, word_ranges, [line_numbers[index] for index in word_indices], columns)


def _collect_columns(words: list[Any], fields: Sequence[str]) -> dict[str, list[str]]:
    """Return the values of each column by name and by position, and of each MISC attribute that has tags."""
    attributes = [word.get("misc") or {} for word in words]
    columns = {}
    for position, name in enumerate(fields):
        if name == "misc":
            values = [
                next(
                    (tag for key, value in token_attributes.items() if _is_entity_tag(tag := value or key)),
                    "O",
                )
                for token_attributes in attributes
            ]
            if set(values) != {"O"}:
                columns[name] = columns[str(position)] = values
        elif name not in ("id", "form"):
            columns[name] = columns[str(position)] = [word[name] for word in words]
    for key in dict.fromkeys(key for token_attributes in attributes for key in token_attributes):
        values = [token_attributes.get(key) or "O" for token_attributes in attributes]
        if any(token_attributes.get(key) == "O" for token_attributes in attributes) or any(
            map(_is_entity_tag, values)
        ):
            columns[key] = values
    return columns


def _is_entity_tag(value: str) -> bool:
    return parse_tag(value, "B-PER") not in (None, "O")
