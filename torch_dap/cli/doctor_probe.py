"""The questions that `torch-dap doctor` asks inside the interpreter it checks. None means "not installed"."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def torch() -> dict[str, Any] | None:
    version = _version_of("torch")
    if version is None:
        return None
    try:
        from ..tensors.torch_internals import missing

        faults = missing() or _trial()
    except Exception as error:
        faults = [f"torch-dap fails with this torch: {error!r}"]
    return {"version": version, "faults": faults}


def debugpy() -> dict[str, Any] | None:
    version = _version_of("debugpy")
    if version is None:
        return None
    from ..agent.pydevd_internals import missing

    return {"version": version, "missing": missing()}


def own_version() -> str | None:
    return _version_of("torch_dap")


def _version_of(package: str) -> str | None:
    spec = find_spec(package)
    # A spec with no origin is only a folder of that name.
    return str(import_module(package).__version__) if spec and spec.origin else None


def _trial() -> list[str]:
    from ..guarding import TensorBreak, guard

    try:
        with guard("new_nan"):
            import_module("torch").zeros(1).div(0)
    except TensorBreak:
        return []
    return ["torch-dap did not notice a NaN that it planted"]
