"""Which tensor was carried over into a second backward, and which backward had freed its graph."""

import ast
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from ....tensors import torch_internals as internals
from ....tensors.graphs import nodes_under
from ....tensors.summary import dtype_name
from ...base import source
from ...base.stacks import Author, Place, Site
from ...context import Context
from ...ops.training import Backward
from . import places, variables

_FREED = "backward through the graph a second time"
_WALKS_AT_A_SITE, _MOST_NAMED = 2, 3


@dataclass(slots=True)
class _Past:
    """A backward that freed its graph."""

    site: Site
    step: int
    #: That of the next node to be made.
    number: int
    #: How far before `number` its nodes were made. A loop repeats these, so only a site's first graphs are walked.
    offsets: frozenset[int]


@dataclass
class _Carried:
    node: Any
    output: int
    #: None where backward began at it.
    user: Any
    freed_by: list[_Past]


class FreedGraphs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._walks: Counter[Site] = Counter()
        self._offsets: dict[Site, frozenset[int]] = {}

    def forget(self) -> None:
        self._walks.clear()

    def note(self, backward: Backward) -> None:
        site, number = backward.site, internals.next_sequence_number()
        if self._walks[site] < _WALKS_AT_A_SITE:
            self._walks[site] += 1
            self._offsets[site] = frozenset(
                number - each for each in map(internals.sequence_number_of, nodes_under(backward.roots))
            )

    def explain(self, backward: Backward, error: BaseException) -> list[str]:
        if _FREED not in str(error):
            return []
        carried = self._carried(backward, lambda past, number: past.number - number in past.offsets)
        if not carried or any(map(self._is_inside_an_old_graph, carried)):
            entrances = self._carried(backward, lambda past, number: True)
            carried = entrances if all(each.user for each in entrances) or not carried else carried
        descriptions = dict.fromkeys(tuple(self._describe(each, error)) for each in carried[:_MOST_NAMED])
        lines = [line for description in descriptions for line in description]
        scope = self._context.session.scope
        for each in carried[:1]:
            culprits = {past.site: past for past in reversed(each.freed_by)}
            for position, past in enumerate(islice(reversed(culprits.values()), _MOST_NAMED)):
                opening = "  or by" if position else "Its graph was freed by"
                lines.append(places.at(f"{opening} the backward of step {past.step}", past.site, scope))
            is_from_before = each.freed_by[0].step < self._context.session.step
            lines.append(
                "Usual fix: detach it, or compute it again in each step."
                if is_from_before
                else "Usual fix: detach it for the first backward, or add the losses and call backward once."
            )
        return lines

    def _is_inside_an_old_graph(self, carried: _Carried) -> bool:
        """An LSTM's state is made from its output's nodes by a few more, which no backward has reached."""
        past = carried.freed_by[0]
        is_user_old = carried.user is not None and internals.sequence_number_of(carried.user) < past.number
        return is_user_old and past.step < self._context.session.step

    def _carried(self, backward: Backward, has_reached: Callable[[_Past, int], bool]) -> list[_Carried]:
        """The edges at which this backward's graph enters one that has been through a backward before."""
        roots = [root for root in backward.roots if isinstance(root, Tensor)]
        pending: deque[tuple[Any, Any, int]] = deque((None, root.grad_fn, root.output_nr) for root in roots)
        seen, found, history = set(), [], list(self._context.history.backwards)
        earlier = [_Past(site, step, number, self._offsets.get(site, frozenset())) for site, step, number in history]
        while pending:
            user, node, output = pending.popleft()
            if node is None or (node, output) in seen:
                continue
            seen.add((node, output))
            number = internals.sequence_number_of(node)
            freed_by = [past for past in earlier if past.number > number and has_reached(past, number)]
            if not freed_by:
                pending += ((node, *edge) for edge in node.next_functions)
            elif any(
                _FREED in fault for each in nodes_under([node]) for fault, _ in internals.saved_tensor_faults(each)
            ):
                found.append(_Carried(node, output, user, freed_by))
        return found

    def _describe(self, carried: _Carried, error: BaseException) -> Iterator[str]:
        context, scope = self._context, self._context.session.scope
        made = places.forward_of(carried.node, context)
        used = carried.user and places.forward_of(carried.user, context)
        name = _variable_holding(carried, error) or (made and _assigned_in(made[0], used and used[0]))
        output = internals.output_of(carried.node, carried.output)
        form = f"{dtype_name(output[0])}[{','.join(map(str, output[1]))}]" if output else "tensor"
        step = carried.freed_by[0].step
        when = f"from step {step}" if step < context.session.step else "from an earlier backward"
        yield f"{f'{name}, {form},' if name else f'The {form}'} was carried over {when}, with its graph"
        if made:
            yield places.at(f"  made by {made[1]}", made[0], scope)
        if used:
            yield places.at(f"  used again by {used[1]}", used[0], scope)


def _variable_holding(carried: _Carried, error: BaseException) -> str | None:
    for name, each in variables.tensors_in_reach(error):
        with suppress(RuntimeError):  # Torch refuses to rebuild the history of some views.
            if each.grad_fn is carried.node and each.output_nr == carried.output:
                return name
    return None


def _assigned_in(made: Site, used: Site | None) -> str | None:
    """A hidden state has been replaced by now. Its name is one that was assigned on its way out, and read again."""
    reading = " ".join(source.statement_text(place) for place in _users_lines(used))
    for place in _users_lines(made):
        names = _targets(source.statement_text(place))
        again = [name for name in names if re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)(?![\w\s,.]*=[^=])", reading)]
        if again or len(names) == 1:
            return (again or names)[0]
    return None


def _users_lines(site: Site | None) -> list[Place]:
    return [place for place in (site.stack.places if site else ()) if place.author is Author.USER]


def _targets(statement: str) -> list[str]:
    try:
        (node,) = ast.parse(statement).body
    except (SyntaxError, ValueError):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AugAssign) else []
    return [ast.unparse(each) for target in targets for each in getattr(target, "elts", [target])]
