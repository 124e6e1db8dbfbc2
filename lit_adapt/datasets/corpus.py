"""Corpora: unlabelled text that is streamed from files, with the evaluation text in it removed."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from lit_adapt.datasets.fingerprints import compute_fingerprint
from lit_adapt.errors import UserError
from lit_adapt.formats.records import detect_format, read_records
from lit_adapt.formats.spans.files import read_span_texts
from lit_adapt.formats.streams import read_lines

Span = tuple[int, int]
NumberedText = tuple[int, str]
"""The line number at which a record starts, and one of its texts."""


class Match(NamedTuple):
    """The evaluation text that `datasets.decontamination` found in one text of a stream."""

    text_index: int
    spans: Sequence[Span]
    """Sorted, disjoint character spans. Empty if the entire text matches."""
    fraction: float
    """The fraction of the text's letters that match."""
    copied_text: str | None = None
    """The text, if it is a copy of an indexed text or sentence, and so matches in any context."""


def remove_match(text: str, match: Match | None) -> str:
    """Return `text` with each span of `match` replaced by one space."""
    if match is None:
        return text
    offsets = [0, *chain.from_iterable(match.spans), len(text)] if match.spans else []
    segments = (text[start:end].strip() for start, end in zip(offsets[::2], offsets[1::2], strict=True))
    return " ".join(filter(None, segments))


def _remove_matches(texts: Iterable[NumberedText], matches: Sequence[Match]) -> Iterable[NumberedText]:
    """Return `texts` without the spans of `matches`, omitting those that become empty."""
    if not matches:
        return texts
    matches_by_index = {match.text_index: match for match in matches}
    return (
        (line, remainder)
        for index, (line, text) in enumerate(texts)
        if (remainder := remove_match(text, matches_by_index.get(index)))
    )


def normalize_text(text: str) -> str:
    """Return `text` as corpora store it: in NFC, without surrounding whitespace."""
    return unicodedata.normalize("NFC", text.strip())


def read_numbered_texts(
    path: Path, columns: Sequence[str], setting: str = "domain.text="
) -> Iterator[NumberedText]:
    """Return each line of the plain text file `path`, or each cell of its `columns`, in NFC, unless blank.

    `setting` is named in the error for a missing column.
    """
    if (texts := read_span_texts(path, columns)) is not None:
        return ((line, unicodedata.normalize("NFC", text)) for line, text in texts)
    if detect_format(path, columns) == "plain":
        return (
            (line, text) for line, text in enumerate(map(normalize_text, read_lines(path)), start=1) if text
        )
    records = read_records(path, columns, setting, all_columns=False)
    return ((record.line, text) for record in records for text in map(normalize_text, record.values) if text)


def read_texts(path: Path, columns: Sequence[str], setting: str = "domain.text=") -> Iterator[str]:
    """Return the texts of `read_numbered_texts` without their line numbers."""
    return (text for _, text in read_numbered_texts(path, columns, setting))


def split_sentences(text: str, language: str) -> list[str]:
    """Return the sentences of `text`, by the rules of `language`."""
    import sentencex

    return [sentence for sentence in map(str.strip, sentencex.segment(language, text)) if sentence]


def split_numbered_texts(texts: Iterable[NumberedText], language: str | None) -> Iterable[NumberedText]:
    """Return the sentences of `texts` by the rules of `language`, or `texts` themselves if it is None."""
    if not language:
        return texts
    return ((line, sentence) for line, text in texts for sentence in split_sentences(text, language))


def batch_by_characters(texts: Iterable[str], character_count: int) -> Iterator[list[str]]:
    """Yield `texts` in batches of about `character_count`, so that memory does not depend on text length."""
    batch: list[str] = []
    batch_character_count = 0
    for text in texts:
        batch.append(text)
        batch_character_count += len(text) + 1
        if batch_character_count >= character_count:
            yield batch
            batch = []
            batch_character_count = 0
    if batch:
        yield batch


def hash_texts(texts: Iterable[NumberedText], hasher: Any) -> Iterator[NumberedText]:
    """Yield `texts`, and update the hashlib object `hasher` with each."""
    for numbered_text in texts:
        hasher.update(numbered_text[1].encode() + b"\xff")  # a byte that UTF-8 never uses
        yield numbered_text


@dataclass(frozen=True, repr=False)
class CorpusFile:
    """One file of a corpus, with the digest and the matches that were computed when the run was planned."""

    path: Path
    columns: tuple[str, ...]
    limit: int | None
    """The maximum number of texts to read."""
    language: str | None
    """If set, texts are split into sentences by this language's rules."""
    digest: str
    """The digest of the texts, before sentence splitting."""
    num_texts: int
    """The number of texts, after sentence splitting."""
    matches: Sequence[Match] = ()
    """The evaluation text in the file. Indices count texts after sentence splitting."""

    @property
    def identity(self) -> str:
        return f"{self.digest} as sentences of {self.language}" if self.language else self.digest

    @property
    def is_plain(self) -> bool:
        return detect_format(self.path, self.columns) == "plain"

    def __iter__(self) -> Iterator[NumberedText]:
        hasher = hashlib.sha256()
        yield from hash_texts(islice(read_numbered_texts(self.path, self.columns), self.limit), hasher)
        # Stage keys and matches were computed from the content at planning time, possibly hours ago.
        if hasher.hexdigest() != self.digest:
            raise UserError(f"{self.path} changed during the run. Run the command again.")

    def read_rows(self) -> Iterator[tuple[str, ...]]:
        """Yield the texts of each record, including blank cells."""
        if len(self.columns) == 1:
            yield from ((text,) for _, text in self)
            return
        last_line = max((line for line, _ in self), default=0)  # this also verifies the digest
        for record in read_records(self.path, self.columns, "task.text="):
            if record.line > last_line:
                return
            yield tuple(map(normalize_text, record.values))


@dataclass(frozen=True, repr=False)
class Corpus:
    """In-memory `texts` and streamed `files`. Iteration yields their texts without the evaluation text."""

    texts: Sequence[str] = ()
    files: Sequence[CorpusFile] = ()
    matches: Sequence[Match] = ()
    """The evaluation text in `texts`. Each file stores its own matches."""

    def __iter__(self) -> Iterator[str]:
        yield from (text for _, text in _remove_matches(enumerate(self.texts), self.matches))
        yield from (text for file in self.files for _, text in self.read_file(file))

    def get_distinct_texts(self) -> list[str]:
        """Return the texts without exact duplicates, in order of first occurrence."""
        return list(dict.fromkeys(self))

    def read_file(self, file: CorpusFile) -> Iterable[NumberedText]:
        """Return the texts of `file` after sentence splitting and decontamination."""
        return _remove_matches(split_numbered_texts(file, file.language), file.matches)

    @property
    def _matches_by_source(self) -> list[Sequence[Match]]:
        return [self.matches, *(file.matches for file in self.files)]

    @property
    def contaminated_text_count(self) -> int:
        """The number of texts and spans that decontamination removes."""
        return sum(len(match.spans) or 1 for matches in self._matches_by_source for match in matches)

    @property
    def num_texts(self) -> int:
        """The number of texts before decontamination."""
        return len(self.texts) + sum(file.num_texts for file in self.files)

    @cached_property
    def identity(self) -> str:
        """A digest of the content and of the removed text. It omits the task, so that tasks share stages."""
        matches_by_source = self._matches_by_source
        copied_texts = {match.copied_text for matches in matches_by_source for match in matches}
        removed: list[Any]
        if None in copied_texts:
            removed = [
                [[match.text_index, match.spans] for match in matches] for matches in matches_by_source
            ]
        else:  # every occurrence of these texts is removed; stored stages are keyed by this form
            removed = sorted({compute_fingerprint(text) for text in copied_texts if text is not None})
        content = [self.texts, [file.identity for file in self.files], removed]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def iterate_texts(source: Corpus | Path) -> Iterable[str]:
    """Return the texts of `source`: a corpus, or the output file of a selection stage."""
    return read_texts(source, ["text"]) if isinstance(source, Path) else source
