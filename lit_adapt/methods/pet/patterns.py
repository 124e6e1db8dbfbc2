"""Patterns, such as `{mask} News: {title} {body}`, and verbalizers, which map each label to its words."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from string import Formatter
from typing import Any

import yaml

from lit_adapt.config.sources import read_yaml
from lit_adapt.errors import UserError, format_suggestion
from lit_adapt.formats.files import require_file, write_text


class Placeholder(Enum):
    """A pattern field that is replaced by a special token."""

    MASK = "mask"
    SEP = "sep"


PatternElement = str | int | Placeholder
"""Literal text, the index of a text column, or a placeholder."""
Verbalizer = dict[str, list[str]]


def make_default_patterns(columns: Sequence[str]) -> list[str]:
    """Return three task-independent patterns over the text `columns`."""
    fields = " ".join(f"{{{column}}}" for column in columns)
    return [f"{{mask}}: {fields}", f"[ Category: {{mask}} ] {fields}", f"{fields} ( {{mask}} )"]


def parse_pattern(pattern: str, columns: Sequence[str]) -> list[PatternElement]:
    """Split `pattern` into elements, resolving its fields against `columns`. Raise UserError if invalid."""

    def make_error(cause: str) -> UserError:
        return UserError(f"The pattern {pattern!r} {cause}")

    fields: dict[str, PatternElement] = {
        column.strip().casefold(): index for index, column in enumerate(columns)
    }
    fields |= {placeholder.value: placeholder for placeholder in Placeholder}
    try:
        parsed = list(Formatter().parse(pattern))
    except ValueError:
        raise make_error("has an unmatched brace. Write {{ or }} for a literal brace.") from None
    elements: list[PatternElement] = []
    for literal, name, format_spec, conversion in parsed:
        if literal:
            elements.append(literal)
        if name is None:
            continue
        name += (f"!{conversion}" if conversion else "") + (f":{format_spec}" if format_spec else "")
        if (element := fields.get(name.strip().casefold())) is None:
            raise make_error(
                f"has the unknown field {{{name}}}: task.text is {', '.join(columns)}. "
                "Correct the name, or list the pattern's columns as 'task.text=[first,second]'."
            )
        elements.append(element)
    if (mask_count := elements.count(Placeholder.MASK)) != 1:
        raise make_error(f"has {mask_count} {{mask}}. Write exactly one, at the position of the label word.")
    if elements.count(Placeholder.SEP) > 1:
        raise make_error("has several {sep}. A model accepts at most two segments.")
    if not any(isinstance(element, int) for element in elements):
        raise make_error(f"has no text column. Add {{{columns[0]}}}.")
    return elements


def make_verbalizer(source: Any, labels: Sequence[str]) -> Verbalizer:
    """Return a validated verbalizer in the order of `labels`.

    `source` is a mapping, the path of a YAML file, or None to derive the words from the label names.
    """
    if source is None:
        return {label: _split_label_name(label) for label in labels}
    if isinstance(source, str | Path):
        source = read_yaml(require_file(source, "verbalizer"))
    if not isinstance(source, Mapping):
        raise UserError("A verbalizer maps labels to words. Write it as {LABEL: word, OTHER: [word, word]}.")
    verbalizer = {}
    for name, words in source.items():
        if (label := unicodedata.normalize("NFC", str(name).strip())) not in labels:
            suggestion = format_suggestion(label, labels)
            raise UserError(f"The verbalizer has the unknown label {label!r}. {suggestion}")
        verbalizer[label] = _normalize_words(label, words if isinstance(words, list | tuple) else [words])
    if missing_labels := [label for label in labels if label not in verbalizer]:
        raise UserError(
            f"The verbalizer has no word for {', '.join(missing_labels[:20])}. Add one for each label."
        )
    return {label: verbalizer[label] for label in labels}


def are_labels_words(labels: Sequence[str]) -> bool:
    """Return whether each of `labels` contains a letter, and so can be its own label word."""
    return all(any(map(str.isalpha, label)) for label in labels)


def write_verbalizer(path: Path, verbalizer: Verbalizer) -> None:
    """Write `verbalizer` to `path` as YAML that `make_verbalizer` reads."""
    write_text(path, yaml.safe_dump(verbalizer, allow_unicode=True, default_flow_style=None, width=200))


def _normalize_words(label: str, words: Sequence[Any]) -> list[str]:
    """Return the distinct `words` of `label` in NFC, or raise UserError if one is not a single word."""
    if not words or not all(isinstance(word, str) and word.strip() for word in words):
        raise UserError(f"The verbalizer maps {label!r} to {words!r}. Give a word, or a list of words.")
    if comma_separated := next((word for word in words if "," in word), None):
        raise UserError(
            f"The verbalizer maps {label!r} to one string of several words. Write [{comma_separated}]."
        )
    return list(dict.fromkeys(unicodedata.normalize("NFC", word.strip()) for word in words))


def _split_label_name(label: str) -> list[str]:
    """Return the words in `label`: `Sci/Tech` has two, and `NOT_SPAM` becomes `Not spam`."""
    words = [" ".join(segment.replace("_", " ").split()) for segment in re.split("[/&,]", label)]
    words = [word.capitalize() if word.isupper() and len(word) > 3 else word for word in words if word]
    return words or [label]
