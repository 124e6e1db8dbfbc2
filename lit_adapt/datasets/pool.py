"""A selection pool: the distinct texts of a corpus on disk, with their locations, for random access."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.decontamination import NgramIndex
from lit_adapt.datasets.fingerprints import compute_fingerprint, to_duplicate_key
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.progress import create_progress_bar

_FORMAT = 1
_ENTRY_DTYPE = np.dtype(
    [("offset", "<i8"), ("size", "<u4"), ("file_index", "<u4"), ("line", "<i8"), ("fingerprint", "<u8")]
)
_CHUNK_SIZE = 4096


def _hash_duplicate_key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(to_duplicate_key(text).encode(), digest_size=8).digest())


def has_punctuation_variants(corpus: Corpus) -> bool:
    """Return whether two texts of `corpus` share a fingerprint without being duplicates."""
    pairs = ((compute_fingerprint(text), _hash_duplicate_key(text)) for text in corpus)
    hashes = np.empty((0, 2), np.uint64)
    # Chunks double in size, so that a large corpus is read only about as far as its first variant.
    while len(chunk := np.fromiter(islice(pairs, max(_CHUNK_SIZE, len(hashes))), (np.uint64, 2))):
        hashes = np.concatenate([hashes, chunk])
        hashes = hashes[hashes[:, 0].argsort()]
        is_equal = hashes[1:] == hashes[:-1]
        if (is_equal[:, 0] & ~is_equal[:, 1]).any():
            return True
    return False


def write_pool(corpus: Corpus, directory: Path, max_texts: int | None = None) -> dict[str, int]:
    """Write a pool of at most `max_texts` of `corpus` to `directory`, and return its statistics.

    Of texts that differ only in case and spacing, the first is retained.
    """
    duplicate_keys = array("Q")

    def write_texts() -> Iterator[tuple[int, ...]]:
        offset = 0
        for file_index, file in enumerate(corpus.files):
            for line, text in corpus.read_file(file):
                byte_count = text_file.write(text.encode())
                duplicate_keys.append(_hash_duplicate_key(text))
                yield offset, byte_count, file_index, line, compute_fingerprint(text)
                offset += byte_count

    with (
        (directory / "texts.bin").open("wb") as text_file,
        (directory / "entries.bin").open("wb") as entry_file,
        create_progress_bar("pool", corpus.num_texts, "texts", delay=2) as progress_bar,
    ):
        entries = write_texts()
        while len(chunk := np.fromiter(islice(entries, _CHUNK_SIZE), _ENTRY_DTYPE)):
            entry_file.write(chunk.tobytes())
            progress_bar.update(len(chunk))
    fingerprints = np.memmap(directory / "entries.bin", _ENTRY_DTYPE, mode="r")["fingerprint"]
    distinct_rows = np.unique(np.frombuffer(duplicate_keys, np.uint64), return_index=True)[1]
    # The rows with the smallest fingerprints are a uniform sample.
    rows = np.sort(distinct_rows[np.argsort(fingerprints[distinct_rows], kind="stable")[:max_texts]])
    np.save(directory / "rows.npy", rows)
    write_json(directory / "pool.json", {"format": _FORMAT})
    return {"texts": len(rows), "duplicates": len(fingerprints) - len(distinct_rows)}


class Pool:
    """The pool in `directory`, without copies of `excluded_texts` or their sentences."""

    def __init__(self, directory: Path, excluded_texts: Sequence[str] = ()) -> None:
        read_versioned_json(directory / "pool.json", _FORMAT)
        self._directory = directory
        self._entries = np.memmap(directory / "entries.bin", _ENTRY_DTYPE, mode="r")
        self.rows: np.ndarray = np.load(directory / "rows.npy")
        """The sorted row indices of the texts that can be selected."""
        if excluded_texts:
            matches = NgramIndex(lambda: excluded_texts).find_matches(self.read_texts(self.rows))
            self.rows = np.delete(self.rows, [match.text_index for match in matches if match.copied_text])

    def __len__(self) -> int:
        return len(self.rows)

    def sample_rows(self, count: int, seed: int) -> np.ndarray:
        """Return `count` rows in random order. For one `seed`, a smaller sample is a prefix of a larger."""
        return np.random.default_rng(seed).permutation(self.rows)[:count].copy()

    def get_byte_sizes(self, rows: np.ndarray) -> np.ndarray:
        """Return the size in bytes of the text of each of `rows`."""
        return self._entries["size"][rows].astype(np.int64)

    def get_locations(self, rows: np.ndarray) -> Iterator[tuple[int, int]]:
        """Return the index in `Corpus.files` and the line number of each of `rows`."""
        return self._iterate_fields(rows, "file_index", "line")

    def read_texts(self, rows: np.ndarray) -> Iterator[str]:
        """Yield the text of each of `rows`."""
        # Not memory-mapped, because mapped pages would count towards a job's memory limit.
        with (self._directory / "texts.bin").open("rb") as file:
            for offset, byte_count in self._iterate_fields(rows, "offset", "size"):
                file.seek(offset)
                yield file.read(byte_count).decode()

    def _iterate_fields(self, rows: np.ndarray, *fields: str) -> Iterator[tuple[int, int]]:
        for start in range(0, len(rows), _CHUNK_SIZE):
            entries = self._entries[rows[start : start + _CHUNK_SIZE]]
            yield from zip(*(entries[field].tolist() for field in fields), strict=True)
