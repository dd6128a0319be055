"""Help and completions, for the debug console and the language server."""

import re
from dataclasses import dataclass

from . import dtypes, ops
from .aten_names import DISPATCHED
from .errors import suggestion
from .patterns import DEVICE_TYPES
from .words import PHASES, WORDS

_VALUES = {
    "dtype": dtypes.NAMES,
    "device": DEVICE_TYPES,
    "phase": PHASES,
    "op": tuple(sorted({*DISPATCHED, *ops.KERNELS, *ops.PARTS})),
}
_VALUE_PLACE = re.compile(r"""\b(\w+)\s*(?:[=!]=|\s(?:not\s+)?in\s*[(\[{](?:[^()\[\]{}]*,)?)\s*(['"]?)$""")
_CLOSED_STRING = re.compile(r"""'[^']*'|"[^"]*\"""")
_AFTER_OPERAND = re.compile(r"""(?:[)\]'"]|\b(?!(?:and|or|not|in|if|else)\b)\w+)\s+$""")


@dataclass(frozen=True)
class Completion:
    label: str
    """The text to put in place of `text[start:offset]`."""
    detail: str
    start: int


def complete(text: str, offset: int) -> list[Completion]:
    """What may follow the first `offset` characters of a condition."""
    head = text[:offset]
    start = len(head)
    while start and (head[start - 1].isalnum() or head[start - 1] == "_"):
        start -= 1
    before, typed = head[:start], head[start:].lower()
    place = _VALUE_PLACE.search(before)
    if place and (word := place[1].lower()) in _VALUES:
        quote = "" if place[2] or word == "dtype" else "'"
        return [Completion(quote + name + quote, word, start) for name in _VALUES[word] if name.startswith(typed)]
    if before.endswith(".") or re.search("['\"]", _CLOSED_STRING.sub("", before)):
        return []
    if _AFTER_OPERAND.search(before):
        choices = {"and": "Both hold.", "or": "Either holds.", "in": "Is one of several."}
    else:
        choices = {word.name: word.meaning for word in WORDS.values()} | {"not": "Does not hold."}
    return [Completion(name, meaning, start) for name, meaning in choices.items() if name.startswith(typed)]


def help_text(word: str | None = None) -> str:
    """Plain text on one word, or on them all."""
    if not word:
        width = max(map(len, WORDS))
        rows = [f"  {entry.name:<{width}}  {entry.meaning}" for entry in WORDS.values()]
        return "\n".join(["A condition is a Python expression over these words:", *rows]).replace("`", "")
    entry = WORDS.get(word.strip().lower())
    if entry is None:
        return f"unknown word '{word}'{suggestion(word, WORDS)}"
    return f"{entry.name}: {entry.meaning}\nExample: {entry.example}".replace("`", "")
