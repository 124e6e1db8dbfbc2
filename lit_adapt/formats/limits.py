"""Upper bounds on input size, far above typical inputs. docs/data.md documents them."""

from lit_adapt.errors import UserError

MAX_RECORD_CHARACTERS = 100_000_000
MAX_NESTING_DEPTH = 100
MAX_LABELS = 50_000
MAX_YAML_BYTES = 5_000_000
MAX_YAML_VALUES = 500_000
MAX_WORKBOOK_BYTES = 2_000_000_000


def make_size_error(location: str) -> UserError:
    """Return the error for a record at `location` that exceeds `MAX_RECORD_CHARACTERS`."""
    return UserError(
        f"{location}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it into several records."
    )


def make_nesting_error(location: str) -> UserError:
    """Return the error for a value at `location` that exceeds `MAX_NESTING_DEPTH`."""
    return UserError(f"{location}: nested deeper than the limit of {MAX_NESTING_DEPTH} levels. Flatten it.")
