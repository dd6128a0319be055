"""Which operation made each tensor, and from what, so that an exception can name the line behind its operand.

The records hang on the tensor's storage, and hold no tensor. So they die with it, and outlast `detach` and `.data`.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from ...tensors.values import PLAIN_TYPES
from ..base.session import Session
from ..base.stacks import Site
from .call_sites import Sites
from .table import OpInfo, Role
from .thread_state import ThreadState

_ATTRIBUTE = "_torch_dap_made"
#: In place of the record of a result on the host, which few will ask for: its shape, dtype, operation, site and step,
#: and last a reference to the unwatched call that returned it, or the shape of what a loss function was given.
UNREAD = "_torch_dap_unread"
_ADMIT = Role.ADMIT
#: Records forget their parents after so many later records or steps, unless they are a site's first or latest.
_MOST_LINKED, _MOST_STEPS = 1 << 14, 8
_FORGOTTEN_TOGETHER = 64
_MOST_ANCESTORS = 2000
_MOST_IN_A_FIRST_PASS, _MOST_SITES = 8, 20_000
_MOST_VIEWS, _MOST_OF_A_LIST, _MOST_OF_A_CALL = 16, 8, 16
#: Taking a stack costs more than a small operation. Late in a long step, one that changes nothing goes without.
_EARLY_OPERATIONS, _SMALL = 4096, 1 << 16


class Made:
    """One tensor, as an operation left it."""

    __slots__ = ("device", "dtype", "op", "parents", "returned_by", "shape", "site", "step", "took_graph")

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        op: str = "",
        site: Site | None = None,
        step: int = -1,
        parents: "list[Made] | None" = None,
        took_graph: Literal["on", "off"] | None = None,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.op, self.site, self.step = op, site, step
        #: None where they are not known.
        self.parents = parents
        #: The unwatched call that it came out of, and its position among the outputs, until a rerun has shown more.
        self.returned_by: tuple[object, int] | None = None
        #: Some operand required a gradient. It is "off" where gradients were switched off.
        self.took_graph = took_graph

    def take_past_of(self, other: "Made") -> None:
        self.op, self.site, self.step, self.parents = other.op, other.site, other.step, other.parents
        self.returned_by, self.took_graph = other.returned_by, other.took_graph


def made(tensor: Tensor) -> Made:
    """An empty record for a tensor that was not seen being made. Raises RuntimeError for one with no storage."""
    key, members = (tensor.shape, tensor.dtype), tensor.untyped_storage().__dict__
    views: dict[object, Made] | None = members.get(_ATTRIBUTE) or (_read(members) if UNREAD in members else None)
    if views is None:
        views = members[_ATTRIBUTE] = {key: Made(*key, tensor.device)}
    elif key not in views:
        _keep(views, key, Made(*key, tensor.device))
    return views[key]


def allocation_of(storage: torch.UntypedStorage) -> Made | None:
    members = vars(storage)
    return next(iter((members.get(_ATTRIBUTE) or _read(members) or {}).values()), None)


def _read(members: dict[str, Any]) -> dict[object, Made] | None:
    """Its parents come with the rerun of its call, so that no chain of them grows without being forgotten."""
    if (unread := members.pop(UNREAD, None)) is None:
        return None
    shape, dtype, op, site, step, source = unread
    record = Made(shape, dtype, torch.device("cpu"), op, site, step)
    if isinstance(source, torch.Size):
        record.parents, record.took_graph = [Made(source, dtype, record.device)], "on"
    else:
        record.returned_by = (source, 0)
    views: dict[object, Made] = members.setdefault(_ATTRIBUTE, {(shape, dtype): record})
    return views


def record_of(tensor: object) -> Made | None:
    try:
        return made(tensor) if type(tensor) in PLAIN_TYPES else None  # type: ignore[arg-type]
    except RuntimeError:  # It has no storage, or no one shape.
        return None


class Lineage:
    def __init__(self, session: Session, sites: Sites) -> None:
        self._session = session
        self._clock = session.clock
        self._sites = sites
        self._linked: deque[Made] = deque()
        self._most_linked = _FORGOTTEN_TOGETHER
        #: Each site's newest old record, as for the data of an epoch.
        self._spared: dict[Site, Made] = {}
        #: What each site made in the first step in which it ran.
        self.first_passes: dict[Site, list[Made]] = {}

    def note(self, state: ThreadState, info: OpInfo, args: Any, result: Any, site: Site | None) -> None:
        """Leaves out backward and the optimizer. `site` is the live one, if it has been taken."""
        if state.backward_frame is not None or (state.in_optimizer and not is_grad_enabled()):
            return
        try:
            if type(result) in PLAIN_TYPES:
                if info.writes and result.is_floating_point():
                    return
                if info.is_view and args and type(args[0]) is Parameter and self._is_known_view(result, site):
                    return
                results = (result,)
            elif type(result) in (tuple, list) and not info.is_paired:
                results, site = result[:_MOST_OF_A_LIST], site or self._sites.here(sys._getframe(1))
            else:
                return
            parents, has_graph = [], False
            for arg in () if info.role is _ADMIT else args:
                if type(arg) in PLAIN_TYPES:
                    parents.append(made(arg))
                    has_graph = has_graph or arg.requires_grad
                elif type(arg) is list and arg and type(arg[0]) is not int:
                    parents += [made(each) for each in arg[:_MOST_OF_A_LIST] if type(each) in PLAIN_TYPES]
            if site is None and (state.count < _EARLY_OPERATIONS or info.writes or _is_notable(result, parents)):
                site = self._sites.here(sys._getframe(1))
            took_graph: Any = ("on" if is_grad_enabled() else "off") if has_graph else None
            for each in results:
                if type(each) in PLAIN_TYPES:
                    key = shape, dtype = each.shape, each.dtype
                    record = Made(shape, dtype, each.device, info.name, site, self._clock.step, parents, took_graph)
                    members = each.untyped_storage().__dict__
                    if _ATTRIBUTE in members:
                        self._note_beside(members[_ATTRIBUTE], record, info, bool(args) and each is args[0])
                    else:
                        members[_ATTRIBUTE] = {key: record}
                    self._link(record)
        except RuntimeError:  # Sparse, nested and transformed tensors have no storage or no shape.
            pass
        except Exception as error:
            self._session.fault(error)

    def note_call(self, call: object, name: str, site: Site, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """A call that ran without the mode counts as one operation."""
        parents = list(filter(None, map(record_of, inputs[:_MOST_OF_A_LIST])))
        for position, output in enumerate(outputs[:_MOST_OF_A_CALL]):
            record = record_of(output)
            if record is not None and record.site is None and record not in parents:
                record.op, record.site, record.step, record.parents = name, site, self._clock.step, parents
                record.returned_by = (call, position)
                self._linked.append(record)
        if len(self._linked) > self._most_linked:
            self._forget_old()

    def _is_known_view(self, view: Tensor, site: Site | None) -> bool:
        """As a layer's weight is transposed in each step."""
        views = view.untyped_storage().__dict__.get(_ATTRIBUTE, ())
        return site in self.first_passes and (view.shape, view.dtype) in views

    def _note_beside(self, views: dict[object, Made], record: Made, info: OpInfo, is_its_operand: bool) -> None:
        """Its storage has records already."""
        key = (record.shape, record.dtype)
        if info.writes:  # Whole numbers may be indices, whose values matter.
            for each, old in list(views.items()):
                views[each] = Made(old.shape, old.dtype, record.device, info.name, record.site, record.step, [old])
                self._link(views[each])
        elif key != next(iter(views)) or info.role is _ADMIT:  # A view must not hide what made its memory.
            if is_its_operand and record.parents:  # As by `unsqueeze_`, after which its old shape is gone.
                record.parents = [next(iter(views.values()))]
            _keep(views, key, record)

    def _link(self, record: Made) -> None:
        site, passes = record.site, self.first_passes
        first = passes.get(site)  # type: ignore[arg-type]
        if first is None:
            is_first = len(passes) < _MOST_SITES
        else:
            is_first = first[0].step == record.step and len(first) < _MOST_IN_A_FIRST_PASS
        if is_first and site is not None and not self._session.is_rewinding:
            passes.setdefault(site, []).append(record)
            return
        self._linked.append(record)
        if len(self._linked) > self._most_linked:
            self._forget_old()

    def _forget_old(self) -> None:
        linked, spared, oldest = self._linked, self._spared, self._clock.step - _MOST_STEPS
        with suppress(IndexError):  # Another thread has emptied it.
            while len(linked) > _MOST_LINKED or linked[0].step < oldest:
                record = linked.popleft()
                if (site := record.site) is None or (site not in spared and len(spared) >= _MOST_SITES):
                    record.parents = None
                    continue
                if site in spared:
                    spared[site].parents = None
                spared[site] = record
        self._most_linked = len(linked) + _FORGOTTEN_TOGETHER


def _is_notable(result: Tensor, parents: list[Made]) -> bool:
    first = (parents[0].shape, parents[0].dtype, parents[0].device) if parents else None
    return first != (result.shape, result.dtype, result.device) or result.numel() > _SMALL


def _keep(views: dict[object, Made], key: object, record: Made) -> None:
    """The first, which is that of the memory's allocation, always stays."""
    if len(views) >= _MOST_VIEWS and key not in views:
        for other in list(views)[1 : _MOST_VIEWS // 2]:
            views.pop(other, None)
    views[key] = record


def ancestors(records: Iterable[Made]) -> Iterator[tuple[Made, Made | None]]:
    """These and what they were made from, the nearest first. Each comes with one that was made from it."""
    found: list[tuple[Made, Made | None]] = [(record, None) for record in records]
    seen = {record for record, _ in found}
    for record, child in found:
        yield record, child
        if len(found) < _MOST_ANCESTORS:
            found += ((parent, record) for parent in record.parents or () if parent not in seen)
            seen.update(record.parents or ())
