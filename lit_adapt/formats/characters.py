"""Regular expression fragments that several readers share: HTML markup and Unicode script classes."""

import re

# Scraped text often has entities that have lost their ampersand.
MARKUP_PATTERN = re.compile(
    r"</?[a-z]\w*(?:\s[^<>=]{1,50}=[^<>]{0,500})?\s*/?>|#x?[\da-f]+;|\b(?:quot|apos|amp|nbsp|lt|gt);"
)
"""Matches an HTML tag or entity in lower-case text."""

IDEOGRAPHS = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fb\u30fc\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
"""A character class, for the `regex` package, of Chinese and Japanese with their punctuation."""

UNSPACED_SCRIPTS = IDEOGRAPHS + r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""A character class, for the `regex` package, of the scripts that put no spaces between words."""
