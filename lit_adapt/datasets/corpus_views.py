"""A corpus as documents, for sentence-pair objectives, and as task rows, for pseudo-labelling."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, count, islice, pairwise
from pathlib import Path

from lit_adapt.datasets.corpus import Corpus, CorpusFile, Match, iterate_texts, remove_match, split_sentences

Row = tuple[str, ...]

_DELIMITER_SAMPLE_LINES = 5000
_MAX_DOCUMENT_SENTENCES = 5000
_MAX_MEAN_DOCUMENT_LINES = 1000  # with longer documents, the blank lines are accidental
_MIN_SHARED_CELL_COUNT = 5
_MIN_SHARED_CELL_FRACTION = 0.01


def _has_document_delimiters(file: CorpusFile) -> bool:
    """Return whether blank lines delimit the documents of `file`, as in BERT's pretraining text."""
    lines = [line for line, _ in islice(file, _DELIMITER_SAMPLE_LINES)] if file.is_plain else []
    gap_count = sum(next_line > line + 1 for line, next_line in pairwise(lines))
    return gap_count > 1 and gap_count * _MAX_MEAN_DOCUMENT_LINES >= len(lines)


def iterate_documents(corpus: Corpus | Path, language: str) -> Iterator[list[str]]:
    """Yield each document of `corpus` as a list of sentences, split by the rules of `language`.

    Each text is a document, unless blank lines delimit its file's documents. A removed line ends one too.
    """
    single_text_documents = corpus if isinstance(corpus, Path) else replace(corpus, files=())
    yield from (split_sentences(text, language) for text in iterate_texts(single_text_documents))
    if isinstance(corpus, Path):
        return
    for file in corpus.files:
        max_line_step = int(_has_document_delimiters(file))
        previous_line = 0
        document: list[str] = []
        for line, text in corpus.read_file(file):
            if document and (
                line > previous_line + max_line_step or len(document) >= _MAX_DOCUMENT_SENTENCES
            ):
                yield document
                document = []
            document += [text] if file.language else split_sentences(text, language)
            previous_line = line
        if document:
            yield document


def iterate_unlabelled_rows(corpus: Corpus, column_count: int) -> Iterator[Row]:
    """Yield the decontaminated rows of `corpus`, with `column_count` cells, unless a cell became empty.

    A cell that many pairs share, such as the target of a stance, reveals no evaluation row and is retained.
    That does not hold for a multiple-choice passage, which is the only cell by which its questions match.
    """
    shared_cells: set[str] = set()
    if column_count == 2 and corpus.contaminated_text_count:
        cells = (pair for row in _read_rows(corpus, column_count) for pair in row)
        match_counts = Counter(cell for cell, remainder in cells if remainder != cell)
        min_count = max(_MIN_SHARED_CELL_COUNT, _MIN_SHARED_CELL_FRACTION * corpus.num_texts / column_count)
        shared_cells = {cell for cell, match_count in match_counts.items() if match_count >= min_count}
    for row in _read_rows(corpus, column_count):
        remainders = [remainder for cell, remainder in row if cell and cell not in shared_cells]
        if remainders and all(remainders):
            yield tuple(cell if cell in shared_cells else remainder for cell, remainder in row)


def _read_rows(corpus: Corpus, column_count: int) -> Iterator[list[tuple[str, str]]]:
    """Yield each row of `corpus` as pairs of a cell and its remainder after decontamination."""
    yield from _pair_cells(batched(corpus.texts, column_count), corpus.matches, count_blanks=True)
    for file in corpus.files:
        yield from _pair_cells(file.read_rows(), file.matches, count_blanks=False)


def _pair_cells(
    rows: Iterable[Row], matches: Sequence[Match], *, count_blanks: bool
) -> Iterator[list[tuple[str, str]]]:
    """Pair each cell of `rows` with its remainder. If `count_blanks`, `matches` also indexes blank cells."""
    matches_by_index = {match.text_index: match for match in matches}
    indices = count()
    for row in rows:
        yield [
            (cell, remove_match(cell, matches_by_index.get(next(indices))) if cell or count_blanks else cell)
            for cell in row
        ]
