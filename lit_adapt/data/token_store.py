"""Token sequences in memory-mapped files, written as a stream."""

import json
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

_METADATA_FILE = "store.json"
_ARRAY_NAMES = ("tokens", "types", "ends", "checksums", "pairs")


class TokenStore:
    """The sequences of token ids in `directory`, including their special tokens."""

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory)
        token_dtype = json.loads((self.directory / _METADATA_FILE).read_text())["dtype"]
        self.tokens = self._map_array("tokens", token_dtype)
        self._token_types = self._map_array("types", "uint8")
        self._end_offsets = self._map_array("ends", "int64")
        self.checksums = self._map_array("checksums", "uint32")
        """The CRC-32 of each sequence, which also serves as a pseudo-random order."""
        self.pairs = self._map_array("pairs", "int64").reshape(-1, 2)
        """For next-sentence prediction: each sequence's document index and second segment's length."""

    def _map_array(self, name: str, dtype: str) -> np.ndarray:
        path = self.directory / f"{name}.bin"
        return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)

    def __reduce__(self) -> tuple:
        # A data loader's worker maps the files again instead of receiving a copy.
        return TokenStore, (self.directory,)

    def __len__(self) -> int:
        return len(self._end_offsets)

    def _get_slice(self, index: int) -> slice:
        return slice(self._end_offsets[index - 1] if index else 0, self._end_offsets[index])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self._get_slice(index)]

    def get_token_types(self, indices: np.ndarray) -> list[np.ndarray] | None:
        """Return the token type ids of the sequences at `indices`, or None if the store has none."""
        if not len(self._token_types):
            return None
        return [self._token_types[self._get_slice(index)] for index in indices]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self._end_offsets, prepend=0).astype(np.int32)


class ConcatenatedStore(TokenStore):
    """A view of the sequences of `first_store` followed by those of `second_store`, without token types."""

    def __init__(self, first_store: TokenStore, second_store: TokenStore) -> None:
        self.first_store = first_store
        self.second_store = second_store
        self.lengths = np.concatenate([first_store.lengths, second_store.lengths])
        self.checksums = np.concatenate([first_store.checksums, second_store.checksums])
        document_offset = first_store.pairs[:, 0].max(initial=0) + 1
        self.pairs = np.concatenate([first_store.pairs, second_store.pairs + np.array([document_offset, 0])])

    def __reduce__(self) -> tuple:
        return ConcatenatedStore, (self.first_store, self.second_store)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return (
            self.first_store[index]
            if index < len(self.first_store)
            else self.second_store[index - len(self.first_store)]
        )

    def get_token_types(self, indices: np.ndarray) -> None:
        return None


class TokenWriter(ExitStack):
    """Writes a new store to `directory`, which `TokenStore` can open after the `with` block."""

    def __init__(self, directory: Path | str, vocab_size: int) -> None:
        super().__init__()
        self.directory = Path(directory)
        self.dtype = "uint16" if vocab_size <= 2**16 else "uint32"
        self.token_count = 0

    def __enter__(self) -> Self:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / _METADATA_FILE).write_text(json.dumps({"format": 1, "dtype": self.dtype}))
        self._files = {
            name: self.enter_context((self.directory / f"{name}.bin").open("wb")) for name in _ARRAY_NAMES
        }
        return self

    def write(
        self,
        sequences: Sequence[Any],
        token_types: Sequence[Any] | None = None,
        pairs: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Append `sequences`, with their `token_types` and their rows of `TokenStore.pairs` if any."""
        buffers = [np.asarray(sequence, self.dtype).tobytes() for sequence in sequences]
        lengths = [len(sequence) for sequence in sequences]
        self._files["tokens"].writelines(buffers)
        self._files["types"].writelines(map(bytes, token_types or ()))
        self._files["ends"].write((self.token_count + np.cumsum(lengths, dtype=np.int64)).tobytes())
        self._files["checksums"].write(np.array(list(map(zlib.crc32, buffers)), np.uint32).tobytes())
        self._files["pairs"].write(np.array(pairs, np.int64).tobytes())
        self.token_count += sum(lengths)
