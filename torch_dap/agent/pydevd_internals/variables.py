"""The frames and variables of a stop, by the editor's ids."""

from typing import Any

from .names import FRAMES, SCHEMA, current_debugger, get


def _find(reference: int) -> tuple[Any, Any, Any]:
    """The tracker, the variable and the scope of a reference or a frame id. Raises KeyError once it has expired."""
    own = get(SCHEMA)._translate_id_from_dap(reference)
    scope, own = (None, own) if isinstance(own, int) else (own, getattr(own, "variable_reference", None))
    tracker = current_debugger().suspended_frames_manager._get_tracker_for_variable_reference(own)
    if tracker is None:
        raise KeyError(reference)
    return tracker, tracker.get_variable(own), scope


def variable_for(reference: int) -> Any:
    """pydevd's variable, with `value` and `evaluate_name`. For a frame's id, the value is the frame."""
    return _find(reference)[1]


def child_variable(reference: int, name: str) -> Any:
    """None if there is no row of that name."""
    _, parent, scope = _find(reference)
    return parent.get_child_variable_named(name, scope=scope)


def describe(name: str, value: object, evaluate_name: str | None, beside: int) -> dict[str, Any]:
    """A DAP Variable that lives as long as the reference or frame id `beside`."""
    tracker, neighbour, _ = _find(beside)
    variable = get(f"{FRAMES}:_ObjectVariable")(
        current_debugger(), name, value, tracker._register_variable, evaluate_name=evaluate_name, frame=neighbour.frame
    )
    data: dict[str, Any] = variable.get_var_data()
    data["variablesReference"] = get(SCHEMA)._translate_id_to_dap(data["variablesReference"])
    return data


def add_resolver(resolver: object) -> None:
    """Puts a TypeResolveProvider before pydevd's own."""
    kind = get("_pydevd_bundle.pydevd_extension_api:TypeResolveProvider")
    get("_pydevd_bundle.pydevd_extension_utils:extensions_of_type")(kind).insert(0, resolver)
