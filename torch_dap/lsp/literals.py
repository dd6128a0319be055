"""A condition inside a string literal of Python or JSON."""

import re
from bisect import bisect_left
from dataclasses import dataclass

_ESCAPE_OR_CHARACTER = re.compile(
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}"
    r"""|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\\r?\n|\\['"\\/nrtbf]|.""",
    re.DOTALL,
)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\n": "", "\r\n": ""}


@dataclass(frozen=True)
class Literal:
    text: str
    #: Where each character of `text` begins in the document, and then where the last one ends.
    offsets: tuple[int, ...]
    #: The quote that would end the literal.
    quote: str

    @classmethod
    def read(cls, body: str, start: int, quote: str, *, raw: bool = False) -> "Literal":
        """`body` is what stands between the quotes, from `start` in the document."""
        if raw:
            return cls(body, tuple(range(start, start + len(body) + 1)), quote)
        pieces = [(_unescape(piece[0]), start + piece.start()) for piece in _ESCAPE_OR_CHARACTER.finditer(body)]
        offsets = (*(offset for character, offset in pieces if character), start + len(body))
        return cls("".join(character for character, _ in pieces), offsets, quote)

    def followed_by(self, other: "Literal") -> "Literal":
        return Literal(self.text + other.text, self.offsets[:-1] + other.offsets, other.quote)

    def index_at(self, offset: int) -> int | None:
        """The place in `text` of an offset in the document; None outside the literal."""
        return bisect_left(self.offsets, offset) if self.offsets[0] <= offset <= self.offsets[-1] else None


def _unescape(piece: str) -> str:
    if len(piece) == 1:
        return piece
    if piece[1] in "uUx":
        units = "".join(chr(int(digits[1:], 16)) for digits in piece.split("\\")[1:])
        return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return _ESCAPED.get(piece[1:], piece[1:])
