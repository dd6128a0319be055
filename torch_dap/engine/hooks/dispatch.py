"""The dispatch mode. Its handler runs for every operation, so it makes as few Python calls as it can.

An operation that reads no marked storage and whose result has a finite sum is done with here, and sends no event.
Anything else goes on to `operations`.
"""

from math import isfinite
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...tensors import torch_internals as internals
from ...tensors.devices import capture_probes, is_capturing
from ...tensors.torch_internals import item_of, mode_count, next_sequence_number
from ...tensors.values import PLAIN_TYPES
from ..base.stacks import leave_out_our_frames
from ..context import Context
from ..ops.finite import SUMMABLE, is_clean
from ..ops.table import TABLE, OpInfo, describe, tensors_in
from ..ops.thread_state import ThreadState
from .deferred import DeferredOperations
from .devices.kernels import careful_call
from .operations import Operations
from .scanning import Scanning


class Mode(internals.DispatchMode):
    def __init__(
        self, context: Context, operations: Operations, state: ThreadState, only_records: bool = False
    ) -> None:
        super().__init__()
        self._only_records = only_records
        self.thread_state = state
        self._context = context
        self._operations = operations
        self._scanning = Scanning(context, operations)
        self._deferred = DeferredOperations(context, operations)
        self._muted = context.session.muting.threads
        self._marked = context.marks
        self._note_lineage = context.lineage.note

    def stand_in(self) -> "Mode | None":
        """What takes its place while it is paused."""
        is_needed = self._context.plan.records_calls
        return Mode(self._context, self._operations, self.thread_state, only_records=True) if is_needed else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info = TABLE.get(id(func)) or describe(func)
        kwargs = kwargs or {}
        try:
            # Only the modes of tracers and of fake tensors are ever beneath ours, and ours beneath its stand-in.
            if info.is_bookkeeping or mode_count() or (self._muted and get_ident() in self._muted):
                if info.name == "detach" and self._context.plan.listeners["detached"] and self._context.is_running():
                    self._context.emit("detached", args[0])
                return info.call(*args, **kwargs)
            if (capture_probes or "device" in kwargs) and is_capturing():  # A device is first used by naming it.
                self._context.missed_some = True
                return info.call(*args, **kwargs)
            if types and not PLAIN_TYPES.issuperset(types):
                if all(kind in PLAIN_TYPES or internals.wraps_plain_tensors(kind) for kind in types):
                    return NotImplemented  # The subclass runs, and we see what it does with its plain tensors.
                if torch.compiler.is_compiling():
                    return info.call(*args, **kwargs)

            state, operations, plan = self.thread_state, self._operations, self._context.plan
            if state.log is not None and state.log.is_between_calls(state):
                return state.log.run(self.__torch_dispatch__, func, types, args, kwargs, info)
            state.count += 1
            if not plan.needs_mode:
                return info.call(*args, **kwargs)
            number = next_sequence_number()
            has_no_node = number == state.sequence_number and get_ident() == state.sole_thread
            site = None if has_no_node else operations.note_node(state, info, number)
            if self._only_records:
                return self._deferred.record(state, info, args, kwargs, site)
            if info.writes and (self._context.missed_some or not state.in_optimizer or is_grad_enabled()):
                operations.note_write(state, info, args, kwargs)

            is_suspect = info.always_follows
            if self._marked and info.looks_at_operands:
                try:
                    for operand in (*args, *kwargs.values()) if kwargs else args:
                        if isinstance(operand, Tensor):
                            if id(operand.untyped_storage()) in self._marked:
                                is_suspect = True
                        elif type(operand) is list and operand and isinstance(operand[0], Tensor):
                            is_suspect |= any(id(t.untyped_storage()) in self._marked for t in tensors_in(operand))
                except RuntimeError:  # Sparse tensors have no storage of their own.
                    is_suspect = True
            if info.takes_literals:
                for operand in args:
                    if type(operand) is float and not abs(operand) < info.literal_limit:
                        is_suspect = True
            if state.defers and self._deferred.takes(state, info, args, kwargs):
                return self._deferred.run(state, info, args, kwargs, is_suspect, site)
            state.until_detailed -= 1
            if info.may_need_care and (call := careful_call(info, args, kwargs)):
                return operations.run_in_detail(state, info, args, kwargs, is_suspect, call)
            if is_suspect or state.until_detailed < 0:
                if plan.scanner and not is_suspect:
                    return self._scanning.run(plan, state, info, args, kwargs, site)
                return operations.run_in_detail(state, info, args, kwargs, is_suspect)

            try:
                result = info.call(*args, **kwargs)
            except Exception as error:
                operations.failed(state, info, args, kwargs, error)
                raise
            if state.backward_frame is None:
                self._note_lineage(state, info, args, result, site)
            if info.scans:
                try:
                    if type(result) in PLAIN_TYPES and result.dtype in SUMMABLE and info.returns_all_it_writes:
                        if isfinite(item_of(result.sum())):
                            return result
                    elif _are_finite_on_host(info, result) or is_clean(info, args, kwargs, result):
                        return result
                except Exception:  # Meta and nested tensors, for two. The checks know them, and report real faults.
                    pass
                operations.follow(state, info, args, kwargs, result)
            return result
        except Exception as error:
            if not info.refused_a_number(error):
                leave_out_our_frames(error)
                raise
        return info.call_on_tensors(args, kwargs)


def _are_finite_on_host(info: OpInfo, results: Any) -> bool:
    """The quick way for several results. False proves nothing. On a device each read would be a wait."""
    if type(results) is not tuple or not info.returns_all_it_writes or info.has_work_space:
        return False
    for each in results:
        if type(each) is not Tensor or not each.is_cpu or each.dtype not in SUMMABLE:
            return False
        if not isfinite(item_of(each.sum() if each.ndim else each)):
            return False
    return True


internals.hide_from_compiler(Mode.__torch_dispatch__)
