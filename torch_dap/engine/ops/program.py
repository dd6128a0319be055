"""What is known of the running program, whichever checks are on."""

import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

from torch import Tensor

from ..base.scope import Scope
from ..base.session import Session
from ..base.stacks import Author, Site, Stack
from .call_sites import Sites
from .finite import memory_of
from .history import RecentSteps, UpdateCounts
from .isolation import Faults, Shield
from .lineage import Lineage
from .module_names import ModuleNames
from .recent_ranges import RecentRanges
from .table import OpInfo
from .thread_state import ThreadState, ThreadStates


class Mark(Protocol):
    """Set on a storage by a check, so that every operation that reads it is sent to the checks."""

    @property
    def is_unread(self) -> bool:
        """Its memory is uninitialised, or a collective may still be filling it."""


class LossScale:
    def __init__(self) -> None:
        #: The GradScaler, from its `scale(loss)` until its `update()`.
        self.scaler: Any = None
        #: It is multiplying the loss, or backward is running on such a loss.
        self.is_applied = False

    @property
    def is_on(self) -> bool:
        return self.scaler is not None

    def factor(self) -> float:
        return float(self.scaler.get_scale()) if self.is_on else 1.0


class Program:
    def __init__(self, session: Session, is_late: bool) -> None:
        self.session = session
        self.faults = Faults(session)
        #: Makes the setting for our work on tensors in the program's threads.
        self.shield: Callable[[], Shield] = partial(Shield, session.muting.threads, self.faults)
        self.modules = ModuleNames(session.clock)
        self.sites = Sites(self.modules)
        self.lineage = Lineage(session, self.sites)
        self.threads = ThreadStates()
        self.loss_scale = LossScale()
        self.recent_ranges = RecentRanges()
        self.history = RecentSteps()
        self.update_counts = UpdateCounts()
        #: By `id` of the storage's Python object, which torch keeps for as long as the storage lives.
        self.marks: dict[int, Any] = {}
        #: Some operations have run unwatched, so an unmarked storage may hold anything.
        self.missed_some = is_late

    def is_unread(self, tensor: Tensor) -> bool:
        memory = memory_of(tensor) if self.marks else None
        mark: Mark | None = None if memory is None else self.marks.get(id(memory.untyped_storage()))
        return mark is not None and mark.is_unread

    def is_marked(self, tensor: Tensor) -> bool:
        """Whether a check knows where non-finite values in its storage came from."""
        memory = memory_of(tensor) if self.marks else None
        mark: Mark | None = None if memory is None else self.marks.get(id(memory.untyped_storage()))
        return mark is not None and not mark.is_unread

    def stack_here(self) -> Stack:
        return self.sites.here(sys._getframe(1)).stack

    def site_of(self, frame: FrameType | None) -> Site:
        """For a hook outside any shield."""
        with self.faults:
            return self.sites.here(frame)
        return Site(Stack(()))

    def live_site(self, state: ThreadState, frame: FrameType | None) -> Site:
        """From the frame that called an operation, or any of ours. Autograd's threads go by the one that waits."""
        site, waiting = self.sites.here(frame), state.backward_frame
        if waiting and get_ident() != state.ident and all(p.author is Author.TORCH for p in site.stack.places):
            return self.sites.here(waiting)
        return site

    def site_key(self, state: ThreadState, info: OpInfo, site: Site, node: Any, scope: Scope) -> object:
        """Operations that share one have the same name, stacks, module, phase, thread and line to blame."""
        forward = None if node is None else (self.threads.forward_of(node, state),)
        return info, site, forward, state.in_optimizer, scope, state.serial, state.ident
