"""Choose the rows that one request gets, for editors that ask in pages and for those that do not."""

from dataclasses import dataclass

from .reader import Reader
from .view import Row, Text, View

PAGE = 100
_LARGEST_PAGE = 10_000


@dataclass(frozen=True)
class Page:
    """The `filter`, `start` and `count` of a DAP variables request."""

    kind: str | None = None
    start: int = 0
    count: int = 0


class Range(View):
    """The items of another view from `start` to `stop`, split until each part fits a page."""

    has_named = True

    def __init__(self, whole: View, start: int, stop: int) -> None:
        self._whole = whole
        self._start = start
        self._stop = stop

    def text(self, reader: Reader) -> Text:
        return Text(f"{self._stop - self._start:,} more")

    def named(self, reader: Reader) -> list[Row]:
        step = 1
        while self._stop - self._start > step * PAGE:
            step *= PAGE
        if step == 1:
            return self._whole.items(self._start, self._stop)
        starts = range(self._start, self._stop, step)
        return [_range_row(self._whole, start, min(start + step, self._stop)) for start in starts]


def rows_of(view: View, page: Page, reader: Reader) -> list[Row] | None:
    """A view has named rows or items, never both. None leaves the rows to debugpy."""
    start, count = max(page.start, 0), max(page.count, 0)
    if view.has_named:
        rows = [] if page.kind == "indexed" else view.named(reader)
        return rows and rows[start : start + count if count else None]
    if page.kind == "named":
        return []
    wanted = min(start + count, view.item_count) if count else view.item_count
    stop = min(wanted, start + (_LARGEST_PAGE if count else PAGE))
    rows = view.items(start, stop) if start < stop else []
    return [*rows, _range_row(view, stop, wanted)] if stop < wanted else rows


def _range_row(view: View, start: int, stop: int) -> Row:
    return Row(f"[{start}:{stop}]", view=Range(view, start, stop))
