"""The debug console's commands."""

import json
from pathlib import Path

import pytest

from tests.support.dap import Refused, line_of

PLAYGROUND = Path(__file__).parent / "programs" / "playground.py"


def test_break_list_and_clear(playground):
    console = playground.stop.console
    first, second = console(".break absmax == 5000"), console(" .break op == 'softmax'; hits >= 2")
    assert console(".list") == f"{first}\n{second}"
    assert playground.run_step() == [(line_of(PLAYGROUND, tag), "exception") for tag in ("large", "softmax")]
    console = playground.stop.console
    assert "(met 2×)" in console(".list")
    console(f".clear {first.split()[0]}")
    assert playground.run_step() == [(line_of(PLAYGROUND, "softmax"), "exception")] * 2
    playground.stop.console(".clear")
    assert playground.stop.console(".list") == "No tensor breakpoint is set."


def test_clearing_an_editors_breakpoint_tells_the_editor(playground):
    (answer,) = playground.set_lines({"tag": "large", "condition": "tensor: absmax > 1"})
    assert playground.stop.console(".clear") == "There was nothing to clear."
    playground.stop.console(".clear all")
    assert playground.client.wait_for_event("breakpoint")["breakpoint"]["id"] == answer["id"]
    assert playground.run_step() == []


def test_watch(playground):
    playground.stop.console(".watch table[0] if max > 1")
    assert playground.run_step() == [(line_of(PLAYGROUND, "first_row"), "data breakpoint")]


def test_commands_work_while_the_program_runs(playground):
    playground.client.set_breakpoints()
    playground.stop.resume()
    playground.client.console(".watch model.head.bias")
    playground.stop = playground.client.wait_for_stop()
    assert playground.stop.is_at("update")


@pytest.mark.stepping
def test_op_steps_one_operation(playground):
    seen = []
    for _ in range(4):
        playground.stop.console(".op")
        playground.stop = stop = playground.client.wait_for_stop()
        seen.append((stop.reason, stop.hit["origin"]["op"]))
    assert seen == [("step", op) for op in ("ones", "mul", "t", "clone")]
    assert playground.run_step() == []


@pytest.mark.parametrize(
    ("scope", "stops"),
    [
        ("", 3),
        ("exclude *metrics*", 2),
        ("include playground_metrics", 1),
        ("modules blocks.1", 1),
        ("excludeOps=softmax,cumsum", 0),
        ("steps :1", 0),
        ("roots /nowhere", 0),
        ('{"modules": ["blocks.*"], "steps": "1:"}', 2),
    ],
)
def test_scope_limits_conditions(playground, scope, stops):
    playground.stop.console(f".scope {scope}")
    playground.stop.console(".break op in ('softmax', 'cumsum')")
    assert len(playground.run_step()) == stops


def test_scope_shows_and_changes_one_key_at_a_time(playground):
    console = playground.stop.console
    console(".scope exclude 'my metrics' b")
    assert json.loads(console(".scope steps 5:")) == {"exclude": ["my metrics", "b"], "steps": "5:"}
    assert json.loads(console(".scope exclude")) == json.loads(console(".scope")) == {"steps": "5:"}


def test_excluded_frames_are_greyed(playground):
    metrics = PLAYGROUND.with_name("playground_metrics.py")
    playground.stop.console(".scope exclude *metrics*")
    playground.client.set_breakpoints("cumsum", path=metrics)
    hints = [frame.get("presentationHint") for frame in playground.go().frames]
    playground.client.set_breakpoints(path=metrics)
    assert hints == ["subtle", None, None]


def test_help_lists_commands_and_words(playground):
    everything = playground.stop.console(".help")
    assert [text for text in (".break", ".watch", ".op", ".snap", "absmax") if text not in everything] == []
    assert "Example" in playground.stop.console(".help zeros")
    assert playground.stop.console(".help .watch").startswith(".watch EXPR")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (".braek nan", "did you mean '.break'"),
        (".break", "Give a condition"),
        (".break absmx > 1", "column 1.*absmax"),
        (".break nan; hits often", "hit count"),
        (".watch i", "tensor"),
        (".watch nothing", "NameError"),
        (".clear 999999", "no breakpoint 999999"),
        (".scope exlude x", "did you mean 'exclude'"),
        (".scope steps soon", "slice"),
        (".scope {", "not JSON"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(playground, line, complaint):
    with pytest.raises(Refused, match=complaint):
        playground.stop.console(line)


@pytest.mark.parametrize(
    ("text", "completed"),
    [
        (".br", ".break"),
        (".break nan and absmi", ".break nan and absmin"),
        (".watch table if zer", ".watch table if zeros"),
        (".scope excludeO", ".scope excludeOps"),
        (".watch optimi", ".watch optimizer"),
        ("optimi", "optimizer"),
    ],
)
def test_completions(playground, text, completed):
    found = playground.client.request("completions", text=text, column=len(text) + 1, frameId=playground.stop.frame_id)
    (target,) = found["targets"]
    assert completed.endswith(target["label"])
    if target["type"] == "keyword":
        assert text[: len(text) - target["length"]] + target["label"] == completed


def test_the_viewers_requests_are_routed_by_name(playground):
    with pytest.raises(Refused, match="'torchDap/nothing' is not supported"):
        playground.client.request("torchDap/nothing", frameId=playground.stop.frame_id)
    with pytest.raises(Refused, match="NameError"):
        playground.client.request("torchDap/view", frameId=playground.stop.frame_id, expression="nothing", query={})
