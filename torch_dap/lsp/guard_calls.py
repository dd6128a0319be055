"""Finds the conditions in `guard("…")` calls. It scans tokens, since a file being typed seldom parses."""

import re
from collections.abc import Iterator

from .literals import Literal

_TOKEN = re.compile(
    r"""(?P<comment>\#[^\r\n]*)
    | (?P<prefix>[rRbBuUfFtT]{0,2}) (?P<quote>'''|\"\"\"|(?P<short>['"]))
      (?P<body>(?:\\(?:\r\n|.)|(?!(?P=quote))(?(short)[^\r\n]|.))*) (?P=quote)?
    | [\w.]+ | [^\s\\]""",
    re.VERBOSE | re.DOTALL,
)
_MODULE_ALIAS = re.compile(r"\btorch_dap\s+as\s+(\w+)")
_IMPORTED_NAME = re.compile(r"\bfrom\s+torch_dap\s+import\s+(?:\([^)]*?|[^\r\n]*?)\bguard\b(?:\s+as\s+(\w+))?")
_OTHER_GUARD = re.compile(r"\b(?:def|class|as)\s+guard\b|\bguard\s*[=:,)]|\bimport\s+(?:\*|[^\r\n]*\bguard\b)")
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")

_Token = re.Match[str]


def conditions_in(text: str) -> list[Literal]:
    if "guard" not in text:
        return []
    names = _names_of_guard(text)
    tokens = [token for token in _TOKEN.finditer(text) if not token["comment"]]
    calls = (index + 2 for index, token in enumerate(tokens[:-1]) if token[0] in names and tokens[index + 1][0] == "(")
    return [literal for start in calls for literal in _literals(tokens, start)]


def _names_of_guard(text: str) -> set[str]:
    names = {f"{module}.guard" for module in ("torch_dap", *_MODULE_ALIAS.findall(text))}
    names.update(alias or "guard" for alias in _IMPORTED_NAME.findall(text))
    return names if _OTHER_GUARD.search(text) else names | {"guard"}


def _literals(tokens: list[_Token], start: int) -> Iterator[Literal]:
    """The positional arguments that are plain text."""
    for argument in _arguments(tokens, start):
        if argument and all(token["quote"] and token["prefix"].lower() in ("", "r", "u") for token in argument):
            literal, *others = map(_literal, argument)
            for other in others:
                literal = literal.followed_by(other)
            yield literal


def _arguments(tokens: list[_Token], start: int) -> Iterator[list[_Token]]:
    depth = 0
    for index in range(start, len(tokens)):
        token = tokens[index]
        depth += (token[0] in _OPENERS) - (token[0] in _CLOSERS)
        if token["quote"] and token.end("body") == token.end():  # The user has not closed it yet.
            yield tokens[start : index + 1]
            return
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield tokens[start:index]
            start = index + 1
        if depth < 0:
            return
    yield tokens[start:]


def _literal(token: _Token) -> Literal:
    return Literal.read(token["body"], token.start("body"), token["quote"], raw=token["prefix"].lower() == "r")
