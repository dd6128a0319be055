"""Lets the views give the rows of a variable.

pydevd's own extension points go by type and know nothing of pages, so they could not tell a list of tensors from any
other list, nor serve rows 5000 to 5100.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from _pydevd_bundle import pydevd_api, pydevd_comm
from _pydevd_bundle.pydevd_suspended_frames import _ObjectVariable

Json = dict[str, Any]

_request = threading.local()
_UNBLOCK_TIMEOUT = "PYDEVD_UNBLOCK_THREADS_ON_VARIABLES_TIMEOUT"


class Variable(_ObjectVariable):  # type: ignore[misc]
    """A row with a reference of its own, where pydevd gives one to each object. It lives until its thread resumes."""

    #: Its children may take any time to make.
    is_slow = False

    def __init__(self, beside: Any, name: str, value: object, evaluate_name: str | None) -> None:
        register = beside._register_variable
        super().__init__(beside.py_db, name, value, register, evaluate_name=evaluate_name, frame=beside.frame)

    def get_variable_reference(self) -> int:
        return id(self)


def current_request() -> Any:
    """What `begin` made of the variables request that this thread is answering, if any."""
    return getattr(_request, "state", None)


@contextmanager
def _patience_for(debugger: Any, reference: object) -> Iterator[None]:
    """pydevd takes three seconds of work for a deadlock, lets the other threads run, and announces a new stop."""
    try:
        variable = debugger.suspended_frames_manager.get_variable(reference)
    except KeyError:
        variable = None
    timeout = getattr(pydevd_comm, _UNBLOCK_TIMEOUT, -1)
    if not getattr(variable, "is_slow", False) or timeout < 0:
        yield
        return
    setattr(pydevd_comm, _UNBLOCK_TIMEOUT, -1)
    try:
        yield
    finally:
        setattr(pydevd_comm, _UNBLOCK_TIMEOUT, timeout)


def intercept(
    begin: Callable[[Json], object],
    describe: Callable[[Any, str | None], Json | None],
    children: Callable[[Any], list[Any] | None],
    child_named: Callable[[Any, str], Any],
) -> None:
    """Gives these the first word on each variable. Where one returns None, pydevd answers as usual."""
    answer = pydevd_api.internal_get_variable_json
    stock_describe = _ObjectVariable.get_var_data
    stock_children = _ObjectVariable.get_children_variables
    stock_child_named = _ObjectVariable.get_child_variable_named

    def internal_get_variable_json(debugger: Any, request: Any) -> None:
        _request.state = begin({key: getattr(request.arguments, key) for key in ("filter", "start", "count")})
        try:
            with _patience_for(debugger, request.arguments.variablesReference):
                answer(debugger, request)
        finally:
            _request.state = None

    def get_var_data(variable: Any, fmt: Json | None = None, context: str | None = None, **limits: Any) -> Any:
        data = describe(variable, context)
        if data is None:
            return stock_describe(variable, fmt, context, **limits)
        if variable._is_return_value:
            data["name"] = f"(return) {data['name']}"
        return data

    def get_children_variables(variable: Any, fmt: Json | None = None, scope: Any = None) -> Any:
        found = children(variable)
        return stock_children(variable, fmt=fmt, scope=scope) if found is None else found

    def get_child_variable_named(variable: Any, name: str, fmt: Json | None = None, scope: Any = None) -> Any:
        return child_named(variable, name) or stock_child_named(variable, name, fmt=fmt, scope=scope)

    pydevd_api.internal_get_variable_json = internal_get_variable_json
    _ObjectVariable.get_var_data = get_var_data
    _ObjectVariable.get_children_variables = get_children_variables
    _ObjectVariable.get_child_variable_named = get_child_variable_named
