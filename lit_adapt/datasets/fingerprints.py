"""Text hashes that ignore case, spacing, punctuation and markup, and bottom-k sampling by them.

Fingerprints order samples and group rows for the dev split, so changing them changes stored stages' inputs.
"""

import hashlib
import heapq
import html
import re
import unicodedata
from collections.abc import Iterable

from lit_adapt.formats.characters import MARKUP_PATTERN

_NOT_ALPHANUMERIC = re.compile(r"(?:[^\w\u0900-\u0963\u0966-\u0e4e]|_)+")  # retains Indic and Thai vowels
_ASCII_NOT_ALPHANUMERIC = bytes(code for code in range(128) if not chr(code).isalnum())


def _encode_letters(text: str) -> bytes:
    """Return the case-folded letters and digits of `text`, outside markup, as UTF-8."""
    if "<" in text or ";" in text:
        text = MARKUP_PATTERN.sub("", html.unescape(text).lower())
    if text.isascii():  # much faster
        return text.lower().encode().translate(None, _ASCII_NOT_ALPHANUMERIC)
    return _NOT_ALPHANUMERIC.sub("", unicodedata.normalize("NFKC", text).casefold()).encode()


def compute_fingerprint(text: str) -> int:
    """Return the 64-bit hash of the letters and digits of `text`, or of `text` if it has none."""
    content = _encode_letters(text) or text.strip().encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def to_duplicate_key(text: str) -> str:
    """Return a key that is equal for texts that differ only in case and spacing."""
    return " ".join(text.casefold().split())


def sample_bottom_k[Item](hashed_items: Iterable[tuple[int, Item]], count: int) -> list[Item]:
    """Return the `count` items with the smallest hashes among `hashed_items`, one per hash.

    With fingerprints as hashes, this is a uniform sample of the distinct items, in memory bounded by `count`.
    """
    items_by_hash: dict[int, Item] = {}
    threshold = 2**64

    def select_smallest() -> dict[int, Item]:
        return {item_hash: items_by_hash[item_hash] for item_hash in heapq.nsmallest(count, items_by_hash)}

    for item_hash, item in hashed_items:
        if item_hash < threshold:
            items_by_hash.setdefault(item_hash, item)
            if len(items_by_hash) >= 2 * count:
                items_by_hash = select_smallest()
                threshold = max(items_by_hash)
    return list(select_smallest().values())
