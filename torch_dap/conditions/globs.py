"""Patterns for the names of modules, parameters and operations."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from .errors import suggestion


def matches(name: str | None, pattern: str) -> bool:
    """Whether the whole name fits the glob. `*` crosses dots, and nothing matches a missing name."""
    return name is not None and (name == pattern or fnmatchcase(name, pattern))


def unmatched(patterns: Iterable[tuple[str, str]], names: dict[str, set[str]]) -> Iterator[tuple[str, str, str]]:
    """Each word and pattern that fits none of that word's names, with a suggestion to end a sentence."""
    for word, pattern in patterns:
        if not any(matches(name, pattern) for name in names[word]):
            yield word, pattern, suggestion(pattern, names[word])


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
