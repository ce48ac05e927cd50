"""The forms in which IDs are compared. Owners use them to link rows, and a caller to look a person up."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

DIGEST_WORDS = 2

_WHOLE_NUMBER = r"^(?:\+|(-))?0*([0-9]+)(?:\.0*)?$"
# These marks are accents, or the optional vowels of Hebrew and Arabic. Others, such as Devanagari's, tell names apart.
_IGNORED = r"[\x{0300}-\x{036f}\x{02b9}-\x{02bf}\x{0591}-\x{05c7}\x{064b}-\x{065f}]|[^\p{L}\p{N}\p{M}]"
# Letters that Unicode does not decompose into a plain letter and an accent.
_PLAIN_LETTERS = {
    "\N{LATIN SMALL LETTER SHARP S}": "ss",
    "\N{LATIN SMALL LETTER AE}": "ae",
    "\N{LATIN SMALL LIGATURE OE}": "oe",
    "\N{LATIN SMALL LETTER O WITH STROKE}": "o",
    "\N{LATIN SMALL LETTER L WITH STROKE}": "l",
    "\N{LATIN SMALL LETTER D WITH STROKE}": "d",
    "\N{LATIN SMALL LETTER H WITH STROKE}": "h",
    "\N{LATIN SMALL LETTER ETH}": "d",
    "\N{LATIN SMALL LETTER THORN}": "th",
    "\N{LATIN SMALL LETTER DOTLESS I}": "i",
    "\N{GREEK SMALL LETTER FINAL SIGMA}": "\N{GREEK SMALL LETTER SIGMA}",
}


def comparable(spellings: pa.Array, is_approximate: bool = False) -> pa.Array:
    """Put texts in lower case, and write a whole number without a plus sign or spare zeros.

    For approximate matching, also take out accents, punctuation and spaces.
    """
    texts = pc.utf8_lower(_plain_numbers(spellings))
    if not is_approximate:
        return texts
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))
        for letter, plain in _PLAIN_LETTERS.items():
            texts = pc.replace_substring(texts, letter, plain)
    return _plain_numbers(pc.replace_substring_regex(texts, _IGNORED, ""))


def digests(texts: pa.Array) -> NDArray[np.int64]:
    """Hash each text into a row of words. There is no key, so a digest is as secret as its text."""
    size = 8 * DIGEST_WORDS
    hashed = (hashlib.blake2b(text, digest_size=size).digest() for text in texts.cast(pa.large_binary()).to_pylist())
    return np.frombuffer(b"".join(hashed), "<i8").reshape(-1, DIGEST_WORDS)


def _plain_numbers(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, _WHOLE_NUMBER, r"\1\2")
