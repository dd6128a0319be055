"""Telling a tensor condition from ordinary Python where an editor accepts both."""

import re

PREFIX = re.compile(r"\s*tensor\s*:", re.IGNORECASE)
_BARE_WORDS = re.compile(r"(nan|inf|nonfinite)(\s+(or|and)\s+(not\s+)?(nan|inf|nonfinite))*")


def tensor_condition(text: str) -> str | None:
    """The condition in `tensor: …` or in bare words such as `nan` and `nan or inf`; None for ordinary Python."""
    if prefix := PREFIX.match(text):
        return text[prefix.end() :].strip()
    words = text.strip().lower()
    return words if _BARE_WORDS.fullmatch(words) else None
