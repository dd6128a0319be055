"""What a data breakpoint can be set on, and the ids under which an editor holds those things."""

import secrets
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from ...engine.core import get_engine
from .. import pydevd_internals
from ..console.command import evaluate, is_tensor
from ..errors import UserError
from ..frames import frames_from

# An editor sends such an id again in the next session, before the program has run.
_LASTING = "name:"
# Editors ask on every right-click, and mostly set nothing.
_UNUSED_KEPT = 32

_offered: dict[str, Any] = {}
_in_use: set[str] = set()


def of_variable(reference: int, name: str) -> dict[str, Any]:
    try:
        parent, child = pydevd_internals.variable_for(reference), pydevd_internals.child_variable(reference, name)
    except KeyError:
        raise UserError("The program has moved on since this variable was shown.") from None
    if child is None:
        raise UserError(f"There is no variable {name!r} here.")
    label = child.evaluate_name or name
    if name == "grad" and is_tensor(parent.value):
        return _offer(_target(get_engine().grad_target_of, parent.value, label))
    return _offer(_target(get_engine().target_of, child.value, label))


def of_expression(frame: FrameType | None, text: str) -> dict[str, Any]:
    return _offer(target_of_expression(frame, text))


def target_of_expression(frame: FrameType | None, text: str) -> Any:
    """With no frame, the names are the main module's."""
    text = text.strip()
    is_running, frame = frame is None, frame or _main_frame()
    if text.endswith(".grad") and is_tensor(owner := evaluate(frame, text.removesuffix(".grad"))):
        return _target(get_engine().grad_target_of, owner, text)
    target = _target(partial(get_engine().target_of, is_running=is_running), evaluate(frame, text), text)
    if target.is_gone:
        raise UserError(f"{text} makes a new tensor, which nothing will write. Watch a tensor, or a slice of one.")
    return target


def target_for(data_id: str) -> Any:
    if data_id in _offered:
        return _offered[data_id]
    if not data_id.startswith(_LASTING):
        raise UserError("This tensor belonged to an earlier run: set the breakpoint again.")
    try:
        return get_engine().target_named(data_id.removeprefix(_LASTING))
    except ValueError as error:
        raise UserError(str(error)) from None


def caveat(target: Any) -> str:
    """Python gives no sign when a variable is rebound."""
    if target is None or not target.label.isidentifier() or target.lasting_name is not None:
        return ""
    return f"If {target.label} is assigned another tensor, the watch stays with the old one."


def keep_only(data_ids: set[str]) -> None:
    for data_id in _in_use - data_ids:
        _offered.pop(data_id, None)
    _in_use.clear()
    _in_use.update(data_ids)


def _offer(target: Any) -> dict[str, Any]:
    namesake = _offered.get(_LASTING + (target.lasting_name or ""))
    # Two models that no variable tells apart would share one name.
    lasting = target.lasting_name is not None and (namesake is None or namesake.owner() in (None, target.owner()))
    data_id = _LASTING + target.lasting_name if lasting else f"tensor:{secrets.token_hex(8)}"
    _offered.pop(data_id, None)
    _offered[data_id] = target
    for unused in [key for key in _offered if key not in _in_use][:-_UNUSED_KEPT]:
        del _offered[unused]
    return {"dataId": data_id, "description": target.label, "canPersist": lasting}


def _target(make: Callable[[Any, str], Any], value: object, label: str) -> Any:
    if "torch" not in sys.modules:
        raise UserError(f"{label} is not a tensor or a module.")
    try:
        return make(value, label)
    except ValueError as error:
        raise UserError(str(error)) from None


def _main_frame() -> FrameType | None:
    frames = frames_from(sys._current_frames().get(threading.main_thread().ident or 0))
    in_main = (frame for frame in frames if frame.f_globals.get("__name__") == "__main__")
    return next((frame for frame in in_main if frame.f_code.co_name == "<module>"), None)
