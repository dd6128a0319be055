"""Each place where a condition can go, with a case that must stop and one that must not."""

import re
from pathlib import Path

import pytest

from tests.support.dap import line_of

PLAYGROUND = Path(__file__).parent / "programs" / "playground.py"

pytestmark = pytest.mark.stepping


def at(tag, reason):
    return line_of(PLAYGROUND, tag), reason


def test_no_mode_is_installed_without_a_tensor_breakpoint(playground):
    modes = "torch._C._len_torch_dispatch_stack()"
    assert playground.stop.console(modes) == "0"
    playground.stop.console(".break absmax > 1e9")
    assert playground.go("next").console(modes) == "1"
    playground.stop.console(".clear")
    assert playground.go("next").console(modes) == "0"


def test_a_gutter_condition_applies_to_its_line_only(playground):
    quiet, loud = playground.set_lines(
        {"tag": "guarded", "condition": "tensor: absmax > 1e3"}, {"tag": "large", "condition": " Tensor:absmax>1e3 "}
    )
    assert (quiet["verified"], loud["verified"]) == (True, True)
    stop = playground.go()
    assert (stop.line, stop.reason) == at("large", "breakpoint")
    assert stop.body["hitBreakpointIds"] == [loud["id"]]
    assert stop.scope("Operation")["output"]["value"].startswith("f32[3,4]")
    assert playground.run_step() == []


def test_variables_are_shown_at_a_stop_inside_a_tensor_literal(playground):
    playground.set_lines({"tag": "literal", "condition": "tensor: numel == 2"})
    stop = playground.go()
    assert stop.locals()["x"]["value"].startswith("f32[3,4] all 1")
    assert stop.scope("Operation")["output"]["value"].startswith("f32[2]")


def test_two_shape_conditions_in_one_statement_both_stop(playground):
    first = line_of(PLAYGROUND, "shaped")
    playground.set_lines(*({"line": line, "condition": "tensor: shape == (6,)"} for line in (first, first + 1)))
    assert playground.run_step() == [(first, "breakpoint"), (first + 1, "breakpoint")]


def test_a_bare_word_in_the_gutter_is_a_tensor_condition(playground):
    for words in ("NaN", "nan or inf"):
        playground.set_lines({"tag": "guarded", "condition": words}, {"tag": "large", "condition": words})
        assert playground.run_step() == [at("guarded", "breakpoint")]


def test_a_gutter_condition_sees_callees_and_backward(playground):
    playground.set_lines({"tag": "forward", "condition": "tensor: op == 'softmax' and module == 'blocks.1'"})
    stop = playground.go()
    assert stop.line == stop.hit["origin"]["line"] == line_of(PLAYGROUND, "softmax")
    assert playground.run_step() == []
    playground.set_lines({"tag": "softmax", "condition": "tensor: phase == 'backward' and module == 'blocks.0'"})
    stop = playground.go()
    assert (stop.is_at("backward"), stop.hit["origin"]["line"]) == (True, line_of(PLAYGROUND, "softmax"))


def test_a_gutter_shape_condition_tests_only_the_last_result(playground):
    playground.set_lines({"tag": "shaped", "condition": "tensor: shape != (6,)"})
    assert playground.run_step() == []
    playground.set_lines({"tag": "shaped", "condition": "tensor: shape != [5]"})
    stop = playground.go()
    assert (stop.line, stop.reason) == at("shaped", "breakpoint")
    assert stop.scope("Operation")["output"]["value"].startswith("f32[6]")
    assert playground.go("next").is_at("guarded")


def test_a_gutter_breakpoint_on_a_comment_moves_to_code(playground):
    (answer,) = playground.set_lines({"tag": "comment", "condition": "tensor: absmax > 1e3"})
    assert answer["line"] == line_of(PLAYGROUND, "large")
    assert playground.run_step() == [at("large", "breakpoint")]


@pytest.mark.parametrize(("count", "stops"), [("2", [0, 1, 0, 0]), (">= 3", [0, 0, 1, 1]), ("% 2", [0, 1, 0, 1])])
def test_hit_counts_survive_other_changes_to_the_file(playground, count, stops):
    counted = {"tag": "large", "condition": "tensor: absmax > 1e3", "hitCondition": count}
    seen = []
    for step in range(4):
        playground.set_lines(counted, {"tag": "bottom", "condition": f"{step} < 0"})
        seen.append(len(playground.run_step()))
    assert seen == stops


def test_a_hit_count_counts_the_births_of_one_line_until_it_has_spoken(playground):
    playground.stop.console(".break new_nan; hits >= 2")
    assert [playground.run_step() for _ in range(3)] == [[], [at("guarded", "exception")], []]


def test_log_points_print_summaries_and_do_not_stop(playground):
    playground.set_lines(
        {"tag": "bottom", "logMessage": "large is {large} in {[large]} to {absmax(large):.1e}"},
        {"tag": "first_row", "condition": "tensor: op == 'add'", "logMessage": "up to {absmax}"},
        {"tag": "large", "condition": "tensor: absmax > 1e3", "logMessage": "from {x.shape[0]} rows"},
    )
    assert playground.run_step() == []
    output = playground.new_output()
    assert re.search(r"large is f32\[3,4\] .* in \[f32\[3,4\].* to 5.0e\+03", output)
    assert "up to 2.0  [add" in output
    assert "from 3 rows  [mul: f32[3,4] " in output


@pytest.mark.parametrize(
    ("condition", "stops"),
    [
        ("nan(bad) and i >= 0", 1),
        ("nonfinite(x)", 0),
        ("absmax(large) == 5000 and max(1, 2) == 2 and within(x, 0, 2) == 1 and zeros(guarded) == 1", 2),
        ("shape(x) == (None, 4) and dtype(x) == torch.float and device(x) == 'cpu' and ndim(x) != numel(x)", 2),
        ("shape(x) != 'n 4'", 0),
        ("any(nan(each) for each in (x, bad))", 1),
        ("step + 1 > rank()", 2),
        ("x.sum() > 0", 2),
        ("dtype(x) == float32 and any(map(nan, (x, bad)))", 1),
    ],
)
def test_python_conditions_have_the_words_as_functions(playground, condition, stops):
    playground.set_lines({"tag": "bottom", "condition": condition})
    assert len(playground.run_step() + playground.run_step()) == stops
    assert playground.new_output() == ""


@pytest.mark.parametrize(
    ("condition", "complaint"),
    [
        ("x > 0", "12 elements; add .any()"),
        ("lareg.any()", "did you mean 'large'"),
        ("x +", "SyntaxError"),
        ("nan and i >= 0", "nan(…) to test a variable"),
        ("absmax > 0.5", "Write `tensor: absmax > 0.5`"),
        ("new_nan", "Write `tensor: new_nan`"),
    ],
)
def test_a_failing_python_condition_is_reported_once_and_harms_nothing(playground, condition, complaint):
    playground.set_lines({"tag": "bottom", "condition": condition})
    assert playground.run_step() + playground.run_step() == []
    assert playground.new_output().count(complaint) == 1


@pytest.mark.parametrize(
    ("breakpoint", "complaints"),
    [
        ({"condition": "tensor: nan or absmx > 1"}, ["column 8", "absmax"]),
        ({"condition": "tensor: harm"}, ["breakOn"]),
        ({"condition": "nan", "hitCondition": "often"}, ["hit count"]),
    ],
)
def test_a_mistake_gives_an_unverified_breakpoint_and_a_message(playground, breakpoint, complaints):
    (answer,) = playground.set_lines({"tag": "large", **breakpoint})
    assert not answer["verified"]
    assert [text for text in complaints if text not in answer["message"]] == []
    assert answer["message"] in playground.new_output()


def test_function_breakpoints_mix_with_debugpys(playground):
    wanted = [
        {"name": "tensor: op == 'softmax'", "condition": "module == 'blocks.*'", "hitCondition": "2"},
        {"name": "describe", "condition": "absmax(x) < 1"},
        {"name": "tensor: op == 'conv2d'"},
    ]
    answers = playground.client.request("setFunctionBreakpoints", breakpoints=wanted)["breakpoints"]
    assert [answer["verified"] for answer in answers] == [True] * 3
    stop = playground.go()
    assert (stop.line, stop.reason) == at("softmax", "function breakpoint")
    assert [frame["name"] for frame in stop.frames[:2]] == ["blocks.1 (Block).forward", "Model.forward"]
    assert playground.run_step() == []


@pytest.mark.parametrize(
    ("name", "condition", "tags"),
    [
        ("harm", None, []),
        ("new_inf", None, []),
        ("new_nan", None, ["guarded"]),
        ("new_nan", "op == 'div' or op == 'log'", ["guarded"]),
        ("new_nan", "op != 'div'", []),
        ("tensor", "absmax == 5000", ["large"]),
        ("tensor", "op == 'softmax'; hits 2", ["softmax"]),
        ("tensor", "grad_norm > 0 and param == 'head.bias'", ["backward"]),
        ("tensor", "change > 0 and param == 'head.bias'", ["update"]),
    ],
)
def test_checkboxes(playground, name, condition, tags):
    options = [{"filterId": name, "condition": condition}]
    playground.client.request("setExceptionBreakpoints", filters=["uncaught"], filterOptions=options)
    assert playground.run_step() == [at(tag, "exception") for tag in tags]


def test_checkboxes_are_answered_in_order(playground):
    options = [{"filterId": "tensor"}, {"filterId": "harm", "condition": "stp > 1"}, {"filterId": "uncaught"}]
    answers = playground.client.request("setExceptionBreakpoints", filters=["new_nan", "other"], filterOptions=options)
    assert [answer["verified"] for answer in answers["breakpoints"]] == [True, False, False, False, True]
    assert "column 1" in answers["breakpoints"][3]["message"]


def test_one_event_gives_one_stop_that_names_every_breakpoint(playground):
    (line,) = playground.set_lines({"tag": "large", "condition": "tensor: absmax == 5000"})
    playground.stop.console(".break absmax == 5000")
    assert line["id"] in playground.go().body["hitBreakpointIds"]
    assert len(playground.stop.body["hitBreakpointIds"]) == 2
    assert playground.run_step() == []


def test_breakpoints_change_while_the_program_runs(playground):
    client = playground.client
    client.set_breakpoints()
    for _ in range(3):
        playground.stop.resume()
        client.request("setFunctionBreakpoints", breakpoints=[{"name": "tensor: op == 'cumsum'"}])
        playground.stop = client.wait_for_stop()
        assert playground.stop.is_at("cumsum")
        client.request("setFunctionBreakpoints", breakpoints=[])
