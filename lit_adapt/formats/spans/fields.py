"""Typed access to an annotated row's fields. An error is a `ValueError`; the caller adds the location."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from lit_adapt.formats.cells import find_columns, format_scalar, parse_list_cell

Cells = Mapping[str, Any]
_OFFSET = re.compile(r"\d{1,15}(\.0+)?", re.ASCII)


def find_key(cells: Cells, *names: str) -> str | None:
    """Return the key of the first of `names` that `cells` has, in any case."""
    keys = list(cells)
    if names and names[0] in cells:
        return names[0]
    return next((keys[index] for name in names for index in find_columns(name, keys)), None)


def get_field(cells: Any, *names: str) -> Any:
    """Return the value of the first of `names` in `cells`. Raise ValueError if there is none."""
    if not isinstance(cells, Mapping):
        raise ValueError(f"{str(cells)[:40]!r} is not an object with {names[0]!r}")
    if (key := find_key(cells, *names)) is None:
        raise ValueError(f"it has no {names[0]!r}, only {', '.join(map(repr, list(cells)[:20]))}")
    return cells[key]


def get_optional_field(cells: Cells, *names: str) -> Any:
    """Return the value of the first of `names` in `cells`, or None if it is absent, null, NaN or blank."""
    value = None if (key := find_key(cells, *names)) is None else cells[key]
    return None if value != value or (isinstance(value, str) and not value.strip()) else value


def get_text(cells: Any, *names: str) -> str:
    """Return `get_field(cells, *names)`, which must be valid Unicode text."""
    if not isinstance(text := get_field(cells, *names), str):
        raise ValueError(f"its {names[0]!r} is not a text")
    text.encode()  # raises for a lone surrogate
    return text


def get_list(cells: Any, *names: str) -> list:
    """Return `get_field(cells, *names)`, which must be a list or a table cell that represents one."""
    value = get_field(cells, *names)
    value = parse_list_cell(value.strip() or "[]") if isinstance(value, str) else value
    if not isinstance(value, list):
        raise ValueError(f"its {names[0]!r} is not a list")
    return value


def transpose_lists(value: Cells) -> list[dict[str, Any]]:
    """Return a dict of parallel lists, as `datasets` stores a sequence of objects, as those objects."""
    lists = {key: elements for key, elements in value.items() if isinstance(elements, list)}
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(f"its lists {', '.join(lists)} differ in length")
    return [dict(zip(lists, elements, strict=True)) for elements in zip(*lists.values(), strict=True)]


def unwrap_result(item: Any) -> Any:
    """Return the `value` of the Label Studio result `item`, or `item` itself if it is anything else."""
    return item["value"] if isinstance(item, dict) and isinstance(item.get("value"), dict) else item


def is_offset(value: Any) -> bool:
    """Return whether `value` is a non-negative integer, also as text or as a float."""
    return bool(_OFFSET.fullmatch(str(value).strip()))


def parse_offset(value: Any) -> int:
    if not is_offset(value):
        raise ValueError(f"{str(value)[:40]!r} is not an offset")
    return int(float(value))


def parse_label(value: Any, tag_names: Sequence[str], setting: str) -> str:
    """Return a type or tag as text. A number is an index in `tag_names`, the value of `setting`."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not (is_offset(value) and value < len(tag_names)):
            raise ValueError(
                f"its tag {format_scalar(value)} is a number with no name. List the names in the order of "
                f"their ids, as in '{setting}=[O,B-PER,I-PER]'"
            )
        return tag_names[int(value)]
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{str(value)[:40]!r} is not the name of a tag or an entity type")
    value.encode()  # raises for a lone surrogate
    return unicodedata.normalize("NFC", value.strip())
