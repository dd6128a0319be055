"""Telling a tensor condition from ordinary Python where an editor accepts both."""

import re

PREFIX = re.compile(r"\s*tensor\s*:", re.IGNORECASE)
_BARE_WORDS = ("nan", "inf", "nonfinite")


def tensor_condition(text: str) -> str | None:
    """The condition in `tensor: …` or in a bare `nan`, `inf` or `nonfinite`; None for ordinary Python."""
    if prefix := PREFIX.match(text):
        return text[prefix.end() :].strip()
    word = text.strip().lower()
    return word if word in _BARE_WORDS else None
