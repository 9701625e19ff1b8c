"""The words with which payment APIs and reports say how an operation went.

One list serves the backend's responses, probes and reports. A word that is missing here only leaves
a doubt open, but a wrong one can settle it wrongly. So each must mean the same at every provider.
"""

import re
from typing import Literal

Meaning = Literal["done", "pending", "failed"]

STATUS_MEMBERS = ("status", "state")

_WORDS: dict[Meaning, str] = {
    "done": "succeeded success successful completed complete paid captured settled approved "
    "authorized authorised",
    "pending": "pending processing requires_action requires_capture in_progress",
    "failed": "failed failure declined refused rejected denied error canceled cancelled",
}
_SEPARATORS = re.compile(r"[\s_-]+")
_MEANINGS = {
    _SEPARATORS.sub("", word): meaning
    for meaning, words in _WORDS.items()
    for word in words.split()
}


def meaning_of_word(word: object) -> Meaning | None:
    """Letter case and the separators between words do not count."""
    return _MEANINGS.get(_SEPARATORS.sub("", word).lower()) if isinstance(word, str) else None
