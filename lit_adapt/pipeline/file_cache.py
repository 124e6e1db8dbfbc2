"""Caches digests and decontamination results by each file's size and times, so that it is read only once."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lit_adapt.datasets import decontamination
from lit_adapt.datasets.corpus import (
    Corpus,
    CorpusFile,
    Match,
    hash_texts,
    read_numbered_texts,
    split_numbered_texts,
)
from lit_adapt.datasets.decontamination import NgramIndex, digest_texts
from lit_adapt.datasets.pool import has_punctuation_variants
from lit_adapt.errors import UserError
from lit_adapt.formats.files import write_json
from lit_adapt.pipeline.stage import compute_digest
from lit_adapt.progress import create_progress_bar

_FORMAT = 1
_PROGRESS_INTERVAL = 256


class FileCache:
    """The JSON entries in `cache_dir/files`."""

    def __init__(self, cache_dir: Path) -> None:
        self.root = cache_dir / "files"

    def get_digest(self, path: Path) -> str:
        """Return the SHA-256 of the bytes in `path`."""

        def read_file() -> dict[str, Any]:
            with path.open("rb") as file:
                return {"digest": hashlib.file_digest(file, "sha256").hexdigest()}

        return self._get_or_compute(["bytes", _get_file_signature(path)], read_file)["digest"]

    def read_corpus_file(
        self,
        path: Path,
        columns: Sequence[str],
        setting: str,
        limit: int | None,
        language: str | None,
        exclusions: NgramIndex | None,
    ) -> CorpusFile:
        """Check every record of `path`, digest its texts and search them for `exclusions`, in one pass."""

        def read_file() -> dict[str, Any]:
            hasher = hashlib.sha256()
            text_count = 0

            def stream_texts() -> Iterator[str]:
                nonlocal text_count
                records = hash_texts(islice(read_numbered_texts(path, columns, setting), limit), hasher)
                with create_progress_bar(f"read {path.name}", None, "texts", delay=2) as progress_bar:
                    for text_count, (_, text) in enumerate(split_numbered_texts(records, language), start=1):
                        if not text_count % _PROGRESS_INTERVAL:
                            progress_bar.update(_PROGRESS_INTERVAL)
                        yield text

            texts = stream_texts()
            matches = exclusions.find_matches(texts) if exclusions else []
            for _ in texts:  # exhaust the iterator, which is unread without `exclusions`
                pass
            return {"digest": hasher.hexdigest(), "num_texts": text_count, "matches": matches}

        search_key = [exclusions and exclusions.identity, decontamination.VERSION]
        entry = self._get_or_compute(
            ["corpus", _get_file_signature(path), list(columns), limit, language, search_key], read_file
        )
        matches = [Match(*fields) for fields in entry.pop("matches")]
        return CorpusFile(path, tuple(columns), limit, language, **entry, matches=matches)

    def find_matches(self, texts: Sequence[str], exclusions: NgramIndex) -> list[Match]:
        """Return the matches of `exclusions` in `texts`."""
        key = ["matches", digest_texts(texts), exclusions.identity, decontamination.VERSION]
        entry = self._get_or_compute(key, lambda: {"matches": exclusions.find_matches(texts)})
        return [Match(*fields) for fields in entry["matches"]]

    def has_punctuation_variants(self, corpus: Corpus) -> bool:
        """Return whether two texts of `corpus` differ only in punctuation."""
        key = ["punctuation variants", corpus.identity]
        return self._get_or_compute(key, lambda: {"found": has_punctuation_variants(corpus)})["found"]

    def _get_or_compute(self, key: list, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the entry for `key`, after storing `compute()` if there is none."""
        path = self.root / f"{compute_digest([_FORMAT, key])}.json"
        if path.exists():
            return json.loads(path.read_text(encoding="utf-8"))
        entry = compute()
        with suppress(OSError):  # a read-only cache still serves its finished stages
            write_json(path, entry)
        return entry


@dataclass(frozen=True)
class InputFile:
    """A user's file as a stage argument, keyed by its content."""

    path: Path
    identity: str
    file_cache: FileCache

    def fetch_path(self) -> Path:
        """Return `path`, or raise a `UserError` if its content has changed since planning."""
        if self.file_cache.get_digest(self.path) != self.identity:
            raise UserError(f"{self.path} changed during the run. Run the command again.")
        return self.path


def _get_file_signature(path: Path) -> list:
    # The change time detects an edit that keeps the size and restores the modification time.
    file_status = path.stat()
    return [str(path.resolve()), file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns]
