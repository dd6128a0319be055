"""Which line made an autograd node inside a call that ran without the mode.

A model makes the same nodes each time, so the node is looked up by its position in a run that was watched.
"""

from collections import deque
from typing import Any

from ...tensors.torch_internals import next_sequence_number, sequence_number_of
from ..base.stacks import Site
from .call_sites import ForwardSites, is_named_after

#: The site and operation of each node of a watched run, by the site of the call and the number of its nodes.
Layouts = dict[tuple[Site, int], list[tuple[Site, str] | None]]
_MOST_SPANS, _MOST_LAYOUTS = 1024, 16


#: A call's nodes, numbered from a first up to an end, and its site, name and layouts. One is made for every call.
Span = tuple[int, int, Site, str, Layouts]


class Spans:
    """One thread's."""

    def __init__(self) -> None:
        self.recent: deque[Span] = deque(maxlen=_MOST_SPANS)

    def add(self, span: Span) -> None:
        if span[0] < span[1]:
            self.recent.append(span)

    def forward_of(self, node: Any) -> tuple[Site, str] | None:
        """Where no watched run fits, the call itself is named."""
        number = sequence_number_of(node)
        span = next((each for each in reversed(self.recent) if each[0] <= number), None)
        if span is None or number >= span[1]:
            return None
        first, end, site, name, layouts = span
        if layout := layouts.get((site, end - first)):
            return layout[number - first] or (site, name)
        # It raised half way, or took another branch.
        for layout in (each for (other, _), each in reversed(layouts.items()) if other is site):
            for position in (number - first, len(layout) - (end - number)):
                made = layout[position] if 0 <= position < len(layout) else None
                if made and is_named_after(node, made[1]):
                    return made
        return site, name


def learn_layout(layouts: Layouts, site: Site, first: int, sites: ForwardSites | None) -> None:
    """From a call that has just run under the mode."""
    end = next_sequence_number()
    if sites and first < end:
        layouts[site, end - first] = [sites.get(number) for number in range(first, end)]
        if len(layouts) > _MOST_LAYOUTS:
            del layouts[next(iter(layouts))]
