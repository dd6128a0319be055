"""Introduces autograd's threads to pydevd, so that line breakpoints in a backward on an accelerator stop.

Python did not start them, so they are not traced, and only a hook on one of their nodes can run anything in them.
"""

import threading
from typing import TYPE_CHECKING, Any

from ..engine.check import STEP_EVENTS, Check, Needs
from . import notices, pydevd_internals

if TYPE_CHECKING:
    from ..engine.ops.training import Backward


class AutogradThreads(Check):
    def __init__(self) -> None:
        self._backwards = 0
        self._devices: set[object] = set()
        self._introduced: set[int] = set()

    def needs(self, step: int) -> Needs:
        return Needs(skips_repeats=STEP_EVENTS)

    def before_backward(self, backward: "Backward") -> None:
        """Walks the graph for a loss on a new device, and ever more rarely in case it has spread to another."""
        from ..tensors.graphs import nodes_under

        self._backwards += 1
        devices = {root.device for root in backward.roots if hasattr(root, "device")}
        if devices <= self._devices and self._backwards.bit_count() > 1:
            return
        self._devices |= devices
        nodes = list(nodes_under(backward.roots))
        devices |= {node.variable.device for node in nodes if not node.next_functions and hasattr(node, "variable")}
        if any(device.type != "cpu" for device in devices):
            self._introduced.add(threading.get_ident())
            backward.memo[self] = [node.register_prehook(self._introduce) for node in nodes]

    def after_backward(self, backward: "Backward") -> None:
        for hook in backward.memo.pop(self, ()):
            hook.remove()

    def backward_failed(self, backward: "Backward", error: BaseException) -> None:
        self.after_backward(backward)

    def _introduce(self, gradients: Any) -> None:
        if threading.get_ident() not in self._introduced:
            self._introduced.add(threading.get_ident())
            with notices.contained():
                pydevd_internals.introduce_thread()
