"""The profiler's counts and ranges are the same with the engine on."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.programs import watching


def test_the_profiler_counts_each_operation_once_and_none_of_ours():
    square = torch.ones(8, 8)
    with watching("harm") as seen:
        with torch.profiler.profile(with_flops=True) as profile, torch.profiler.record_function("mine"):
            square @ square
            broken = (-square).sqrt()
        broken.tolist()
    counted = {event.key: (event.count, event.flops) for event in profile.key_averages()}
    assert (counted["aten::mm"], counted["mine"]) == ((1, 1024), (1, 0))
    assert not {"aten::sum", "aten::item"} & set(counted)
    assert "sqrt" in seen.hits[0].message


def test_ranges_reach_the_profiler_as_they_do_without_us():
    def profiled():
        with torch.profiler.profile() as profile, record_function("outer"), record_function("inner", "said"):
            torch.optim.SGD([torch.ones(1, requires_grad=True)]).zero_grad()
        return [
            (each.name, each.cpu_parent and each.cpu_parent.name)
            for each in profile.events()
            if each.is_user_annotation
        ]

    plain = profiled()
    with watching("harm"):
        assert profiled() == plain and len(plain) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_ranges_are_still_operators_to_all_else_that_watches():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard.append(str(func))
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    def listen():
        heard.clear()
        for mode in (Functions, Operators):
            with mode():
                marks_a_range(None)
        graphs = torch.jit.trace(marks_a_range, torch.ones(1)).graph, torch.jit.script(marks_a_range).graph
        return [*heard, *(node.kind() for graph in graphs for node in graph.nodes())]

    heard = []
    with watching("harm"):
        watched = listen()
    assert watched == listen() and sum("_record_function_enter_new" in each for each in watched) >= 3


def marks_a_range(x):
    record = torch.ops.profiler._record_function_enter_new("mine", None)
    torch.ops.profiler._record_function_exit(record)
    return x


def test_a_range_with_a_bad_name_raises_as_it_does_without_us():
    def failure():
        with pytest.raises(RuntimeError) as raised, record_function(7):
            pass
        return str(raised.value), [each.name for each in raised.traceback]

    plain = failure()
    with watching("harm"):
        assert failure() == plain


def test_the_operators_stay_in_the_sets_that_hold_them():
    """Otherwise fx would take the end of a range for dead code."""
    begin, end = torch.ops.profiler._record_function_enter_new, torch.ops.profiler._record_function_exit._RecordFunction
    made_before = {begin, end}
    with watching("harm"):
        made_inside = {begin, end}
        assert begin in made_before and end in made_before
    assert begin in made_inside and end in made_inside
