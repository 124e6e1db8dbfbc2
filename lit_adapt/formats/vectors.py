"""Word vectors as text: GloVe's format, or word2vec's, which adds a header with the matrix shape."""

import unicodedata
from pathlib import Path

import numpy as np

from lit_adapt.errors import UserError
from lit_adapt.formats.streams import read_lines


def read_vectors(path: Path) -> tuple[list[str], np.ndarray]:
    """Return the words of `path` and their vectors, shaped (words, dimension).

    Words are normalized as in `lexical.words`. Of those that become equal, the first is retained.
    """
    vectors: dict[str, np.ndarray] = {}
    declared_count = None
    dimension = row_count = multiword_count = 0
    for line_number, line in enumerate(read_lines(path), start=1):
        fields = line.rstrip().replace("\t", " ").split(" ")
        if not dimension and len(fields) == 2 and all(map(str.isdecimal, fields)):
            declared_count, dimension = map(int, fields)
            continue
        if not line.strip():
            continue
        dimension = dimension or len(fields) - 1
        row_count += 1
        multiword_count += len(fields) > dimension + 1
        try:
            # Count from the end, because some of GloVe's words contain spaces.
            vector = np.array(fields[-dimension:], np.float32)
        except ValueError:
            vector = np.array([np.nan], np.float32)
        if not 0 < dimension < len(fields) or not np.isfinite(vector).all():
            raise UserError(
                f"{path}, line {line_number}: not a word and {dimension or 'some'} numbers. "
                "Give vectors as text."
            )
        vectors.setdefault(unicodedata.normalize("NFKC", " ".join(fields[:-dimension])).casefold(), vector)
    if not vectors:
        raise UserError(f"{path} is empty. Give a file with a word and its vector on each line.")
    if declared_count not in (None, row_count) or 2 * multiword_count >= row_count:
        raise UserError(
            f"{path} has more or fewer words or dimensions than its first line declares. "
            "Check that the file is complete."
        )
    return list(vectors), np.stack(list(vectors.values()))
