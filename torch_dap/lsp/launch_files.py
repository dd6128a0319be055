"""Finds the conditions in a launch.json, with comments, trailing commas, and whatever is not typed yet."""

import re
from dataclasses import dataclass, field

from .literals import Literal

_TOKEN = re.compile(r'//[^\r\n]*|/\*.*?(?:\*/|\Z)|"(?P<body>(?:\\[^\r\n]|[^"\r\n])*)"?|[][{}:,]', re.DOTALL)
_DEBUG_TYPE = "torch-dap"


@dataclass
class _Object:
    #: The key under which this object stands, and its own key that is being read.
    name: str | None
    key: str | None = None
    debug_type: str = _DEBUG_TYPE
    open_lists: int = 0
    conditions: list[Literal] = field(default_factory=list)

    def take(self, value: Literal) -> None:
        holds_conditions = self.key == ("values" if self.name == "record" else "breakOn")
        if self.key == "type":
            self.debug_type = value.text
        # The editor fills in `${input:…}` only at launch.
        elif holds_conditions and "${" not in value.text:
            self.conditions.append(value)


def conditions_in(text: str) -> list[Literal]:
    tokens = [token for token in _TOKEN.finditer(text) if not token[0].startswith("/")]
    objects = [_Object(None)]
    for index, token in enumerate(tokens):
        current = objects[-1]
        if token["body"] is not None:
            literal = Literal.read(token["body"], token.start("body"), '"')
            if index + 1 < len(tokens) and tokens[index + 1][0] == ":":
                current.key, current.open_lists = literal.text, 0
            else:
                current.take(literal)
        elif token[0] == "{":
            objects.append(_Object(current.key))
        elif token[0] == "}":
            _close(objects)
        elif token[0] in "[]":
            current.open_lists += 1 if token[0] == "[" else -1
        elif token[0] == "," and current.open_lists <= 0:
            current.key = None
    while len(objects) > 1:
        _close(objects)
    return objects[0].conditions


def _close(objects: list[_Object]) -> None:
    if len(objects) > 1:
        closed = objects.pop()
        if closed.debug_type == _DEBUG_TYPE:
            objects[-1].conditions += closed.conditions
