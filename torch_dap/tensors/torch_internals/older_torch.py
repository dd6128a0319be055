"""What newer versions of torch do by themselves. Each function is handed the private parts that it needs."""

from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import Tensor


def give_rules_to(mode_type: type[Any], operator_type: Any) -> None:
    """A higher-order operator would raise under a mode for which it has no rule of its own."""
    dispatch = operator_type.dispatch

    def dispatch_with_rule(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        operator.python_key_table[mode_type] = lambda mode, /, *a, **k: mode.__torch_dispatch__(operator, (), a, k)
        return dispatch(operator, *args, **kwargs)

    operator_type.dispatch = dispatch_with_rule


def hide_by_calling(code: CodeType, eval_frame: Any, with_callees: bool) -> None:
    """Dynamo marks code only as it is called. With no globals, closure or real arguments, the call fails at once."""
    hollow = FunctionType(code, {"__builtins__": {}}, closure=tuple(CellType() for _ in code.co_freevars))
    before = eval_frame.set_eval_frame(lambda *_: eval_frame.skip_code_recursive_flag if with_callees else None)
    try:
        hollow(*[None] * code.co_argcount)
    except (NameError, AttributeError, TypeError):
        pass
    finally:
        eval_frame.set_eval_frame(before)


def debug_unwrap_by(functorch: Any) -> Callable[[Tensor], Tensor]:
    def debug_unwrap(tensor: Tensor) -> Tensor:
        while functorch.is_functorch_wrapped_tensor(tensor):
            tensor = functorch.get_unwrapped(tensor)
        return tensor

    return debug_unwrap
