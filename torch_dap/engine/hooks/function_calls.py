"""The events around the functions of torch that checks name in `Needs.functions`."""

from functools import partial
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..base.stacks import without_our_frames
from ..check import FunctionCall, FunctionName
from ..context import Context
from ..plan import Plan
from .patches import Function, Patches, boxed


class FunctionCallHooks:
    """A wrapper stays until the engine is idle, since the program may hold it and compiled code guards on it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._patches = Patches()
        self._wrapped: set[FunctionName] = set()

    def follow(self, plan: Plan) -> None:
        if not plan.is_on:
            self._patches.undo()
            self._wrapped.clear()
        for function in plan.functions - self._wrapped:
            self._wrapped.add(function)
            self._patches.wrap(*function, partial(self._around, function), hides_callees=False)

    def _around(self, name: FunctionName, original: Function) -> Function:
        ours = boxed((self._context, name, set[int]()))

        def call_function(*args: Any, **kwargs: Any) -> Any:
            try:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                context, function, threads_inside = ours.value
                if function not in context.plan.functions or get_ident() in threads_inside or not context.is_running():
                    return original(*args, **kwargs)
                call = FunctionCall(function, list(args), kwargs)
                threads_inside.add(get_ident())
                try:
                    context.emit("function_called", call)
                    call.result = original(*call.args, **call.kwargs)
                    context.emit("function_returned", call)
                finally:
                    threads_inside.discard(get_ident())
                return call.result
            except BaseException as error:
                error.__traceback__ = without_our_frames(error.__traceback__)
                raise

        return call_function
