"""Patterns for the names of modules, parameters and operations."""

from fnmatch import fnmatchcase


def matches(name: str | None, pattern: str) -> bool:
    """Whether the whole name fits the glob. `*` crosses dots, and nothing matches a missing name."""
    return name is not None and (name == pattern or fnmatchcase(name, pattern))


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
