"""From the text that a user typed to a Python syntax tree of bounded size."""

import ast
import re
import warnings

from .errors import ConditionError
from .gutter import PREFIX

MAX_LENGTH = 2000
MAX_DEPTH = 40

# Every repair keeps the length, so that columns stay true.
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_STRING_OR_KEYWORD = re.compile(r"""'[^']*'|"[^"]*"|\b(and|or|not|in)\b""", re.IGNORECASE)
_STRING_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|(#.*)""")
_HINTS = {
    r"&&": "write 'and' for '&&'",
    r"\|\|": "write 'or' for '||'",
    r"!(?!=)": "write 'not' for '!'",
    r"=>": "write '>=' for '=>'",
    r"=<": "write '<=' for '=<'",
    r"(?<![=!<>])=(?!=)|===": "write '==' to compare",
    r"(?<===) *[\w.]*(\*|\d:\d)": "put the pattern in quotes",
}


class Source:
    """A condition's text and tree. Raises ConditionError when the text is not one expression."""

    def __init__(self, typed: str) -> None:
        self._typed = typed
        if len(typed) > MAX_LENGTH:
            raise ConditionError(f"a condition is limited to {MAX_LENGTH} characters", MAX_LENGTH + 1, typed)
        prefix = PREFIX.match(typed)
        rest = typed[prefix.end() if prefix else 0 :].translate(_PLAIN_QUOTES)
        rest = _STRING_OR_COMMENT.sub(lambda found: " " * len(found[0]) if found[1] else found[0], rest).lstrip()
        self._start = len(typed) - len(rest)
        self.text = rest.rstrip()
        spaced = re.sub(r"\s", " ", self.text)
        self._code = _STRING_OR_KEYWORD.sub(lambda found: found[0].lower() if found[1] else found[0], spaced)
        self.tree = self._parse()
        self._check_depth()

    def error(self, node: ast.expr, reason: str) -> ConditionError:
        # The tree counts bytes.
        return self._error_at(len(self._code.encode()[: node.col_offset].decode(errors="ignore")), reason)

    def _error_at(self, offset: int, reason: str) -> ConditionError:
        return ConditionError(reason, self._start + min(max(offset, 0), len(self._code)) + 1, self._typed)

    def _parse(self) -> ast.expr:
        if not self._code:
            raise self._error_at(0, "the condition is empty; try 'nan' or 'absmax > 1e4'")
        if stray := re.search(r"[\x00\ud800-\udfff]", self._code):
            raise self._error_at(stray.start(), f"stray character {stray[0]!r}")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self._code, mode="eval").body
        except SyntaxError as error:
            raise self._syntax_error(error) from None
        except (RecursionError, MemoryError):
            raise self._too_deep() from None

    def _syntax_error(self, error: SyntaxError) -> ConditionError:
        if "too many nested" in error.msg:
            return self._too_deep()
        offset = error.offset - 1 if error.offset else len(self._code)
        for slip, hint in _HINTS.items():
            for found in re.finditer(slip, self._code):
                if found.start() - 1 <= offset <= found.end() + 1:
                    return self._error_at(found.start(), hint)
        if offset >= len(self._code):
            return self._error_at(offset, "the condition ends too soon")
        return self._error_at(offset, error.msg.removesuffix(" (detected at line 1)"))

    def _check_depth(self) -> None:
        level: list[ast.AST] = [self.tree]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise self._too_deep()

    def _too_deep(self) -> ConditionError:
        return self._error_at(0, f"a condition is limited to a depth of {MAX_DEPTH} nested expressions")
