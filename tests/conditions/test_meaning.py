import pickle

import pytest
import torch

from tests.conditions.facts import Facts
from torch_dap.conditions import PRESETS, WORDS, dtypes, parse
from torch_dap.conditions.condition import of_function
from torch_dap.conditions.gutter import tensor_condition
from torch_dap.tensors.summary import dtype_name

# A condition, a word, a value of it that meets the condition, and one that does not.
CASES = [
    ("NaN", "nan", True, False),
    ("  Tensor:nan ", "nan", True, False),
    ("nan | inf", "inf", True, False),
    ("NOT nan AND step == 0", "nan", False, True),
    ("step == 0 and\r\n\tnan", "nan", True, False),
    ("step == 0  # it's first\nand module == '#1'", "module", "#1", "#2"),
    ("absmax\u00a0> 1e3", "absmax", 1001.0, 1000.0),
    ("-1 < mean < 1", "mean", 0.5, 1.5),
    ("max != 0", "max", 1.0, float("nan")),
    ("max == float('inf')", "max", float("inf"), 1.0),
    ("max(abs(min), 2) > 3", "min", -4.0, -1.0),
    ("step % 10 == 0", "step", 20, 21),
    ("step in range(3, 5)", "step", 4, 5),
    ("shape == (None, 3, ...)", "shape", (8, 3), (8, 4, 3)),
    ("shape != (None, 3, ...)", "shape", (3,), (8, 3, 5, 5)),
    ("shape == [2, -1]", "shape", (2, 9), (2,)),
    ("shape == 'b 3 h h'", "shape", (8, 3, 5, 5), (8, 3, 5, 6)),
    ("shape == '[*batch, n, n]'", "shape", (4, 4), (4, 4, 5)),
    ("shape == ('n', ..., 'n')", "shape", (2, 7, 7, 2), (2,)),
    ("shape == ()", "shape", (), (1,)),
    ("shape == (3)", "shape", (3,), (3, 3)),
    ("(2, None) == shape", "shape", (2, 1), (1, 2)),
    ("shape in [(1,), 'n n']", "shape", (4, 4), (4, 1)),
    ("shape[-2:] == [3, None]", "shape", (9, 3, 4), (3, 4, 9)),
    ("shape == (shape[0], shape[0] * 2)", "shape", (2, 4), (2, 2)),
    ("0 in shape", "shape", (2, 0), (2, 1)),
    ("any(size > 9 for size in shape)", "shape", (1, 10), (9, 9)),
    ("dtype == float16", "dtype", "float16", "bfloat16"),
    ("dtype == torch.half", "dtype", "float16", "float32"),
    ("dtype is torch.long", "dtype", "int64", "int32"),
    ("dtype == 'torch.FLOAT16'", "dtype", "float16", "float32"),
    ("dtype != np.float64", "dtype", "float32", "float64"),
    ("dtype == bool", "dtype", "bool", "uint8"),
    ("dtype not in (f32, 'bf16')", "dtype", "float16", "bfloat16"),
    ("device == 'cuda'", "device", "cuda:1", "cpu"),
    ("device != 'cuda:0'", "device", "cuda:1", "cuda:0"),
    ("op == 'aten.mm.default'", "op", "mm", "bmm"),
    ("op == 'add_'", "op", "add", "addmm"),
    ("op in ('mm')", "op", "mm", "m"),
    ("op in ['*mm', 'exp']", "op", "addmm", "expm1"),
    ("op not in {'_foreach_*'}", "op", "add", "foreach_add"),
    ("op != 'linear'", "op", "relu", "addmm"),
    ("op == \u201cexp\u201d", "op", "exp", "log"),
    ("module == 'blocks.*.attn'", "module", "blocks.11.attn", "blocks.1.mlp"),
    ("module != 'blocks.*'", "module", None, "blocks.0"),
    ("module == '*'", "module", "", None),
    ("module is None", "module", None, ""),
    ("module == 'A AND b'", "module", "A AND b", "A and b"),
    ("'attn' in module", "module", "blocks.0.attn.qkv", None),
    ("module.startswith('enc')", "module", "encoder", None),
    ("param in ('*.bias', 'scale')", "param", "head.bias", None),
    ("phase == 'Backward'", "phase", "backward", "forward"),
    ("address == ' 2: 09'", "address", "2:9", "2:90"),
    ("address == '2:9@worker 1'", "address", "2:9@worker 1", "2:9"),
]


@pytest.mark.parametrize(("text", "word", "meets", "misses"), CASES, ids=[case[0] for case in CASES])
def test_a_condition_holds_for_one_value_and_not_for_the_other(text, word, meets, misses):
    condition = parse(text)
    assert condition.holds(Facts(**{word: meets})) is True
    assert condition.holds(Facts(**{word: misses})) is False


def test_expressions_have_the_tensor_and_torch_at_hand():
    facts = Facts(t=torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch=torch, shape=(2, 2))
    assert parse("t[..., 0].sum() > 3 and torch.all(t > 0)").holds(facts)
    assert parse("dtype == t.dtype == torch.get_default_dtype() and device == torch.device('cpu')").holds(facts)
    assert parse("shape == torch.Size([2, 2])").holds(facts)
    assert not parse("t[..., 0].sum() > 4").holds(facts)


@pytest.mark.parametrize("text", ["t > 0", "not t.isnan()", "step == 0 and t > 0", "t > 0 or nan"])
def test_a_many_element_result_says_what_to_add(text):
    with pytest.raises(ValueError, match=r"tensor of 3 elements.*\.any\(\)"):
        parse(text).holds(Facts(t=torch.ones(3)))


def test_a_function_of_the_tensor_is_a_condition():
    condition = of_function(torch.isnan)
    assert (condition.text, condition.event, condition.needs_values) == ("isnan", "operation", True)
    assert condition.holds(Facts(t=torch.tensor(torch.nan)))
    assert not pickle.loads(pickle.dumps(condition)).holds(Facts(t=torch.tensor(1.0)))
    with pytest.raises(ValueError, match="tensor of 3 elements"):
        condition.holds(Facts(t=torch.ones(3)))
    assert of_function(lambda t: True) != of_function(lambda t: False)


def test_cheap_words_are_read_first():
    facts = Facts(std=2.0, nan=True, module="head")
    assert parse("std > 1 and nan and module == 'head' and step == 0").holds(facts)
    assert facts.read == ["step", "module", "nan", "std"]


@pytest.mark.parametrize(
    "text", ["ndim > 1 and t[0, 0] > 0", "nan and shape[5] > 0", "std > 0 and 1 / step > 0", "not (numel or 1 / step)"]
)
def test_a_guard_stays_before_what_it_guards(text):
    assert not parse(text).holds(Facts(ndim=1, t=torch.ones(3)))


def test_operands_keep_their_order_where_their_value_is_used():
    assert parse("(std or step) == 2").holds(Facts(std=2.0, step=5))


@pytest.mark.parametrize(
    ("text", "first_step"),
    [
        ("nan", 0),
        ("step >= 5 and nan", 5),
        ("step > 5", 6),
        ("step > 2.5", 3),
        ("step >= 1e3", 1000),
        ("3 <= step < 9", 3),
        ("not step < 4", 4),
        ("step == 7 or step >= 9", 7),
        ("step in (8, 4)", 4),
        ("step >= 5 or nan", 0),
        ("step != 5", 0),
        ("not step >= 5", 0),
        ("step > rank", 0),
        ("address == '12:3'", 12),
        ("address != '12:3'", 0),
    ],
)
def test_the_first_step_follows_from_the_text(text, first_step):
    assert parse(text).first_step == first_step


@pytest.mark.parametrize(
    ("text", "event", "needs_values", "needs_birth"),
    [
        ("shape == (1,) and op == 'mm'", "operation", False, False),
        ("t.is_contiguous()", "operation", True, False),
        ("(new_nan or new_inf) and step > 1", "operation", True, True),
        ("new_nan or nan", "operation", True, False),
        ("not new_nan", "operation", True, False),
        ("harm and module == 'x'", "harm", False, False),
        ("grad_norm > 1 or nan", "grad_norm", True, False),
        ("change == 0 and param == 'x'", "change", True, False),
    ],
)
def test_a_condition_tells_what_it_needs(text, event, needs_values, needs_birth):
    condition = parse(text)
    assert (condition.event, condition.needs_values, condition.needs_birth) == (event, needs_values, needs_birth)


def test_the_place_alone_can_rule_a_condition_out():
    condition = parse("absmax > 1 and not (op == 'mm' or nan) and step % 2 == 0")
    assert condition.could_hold(Facts(op="exp"))
    assert not condition.could_hold(Facts(op="mm"))
    assert not condition.could_hold(Facts(op="exp", step=1))


def test_name_patterns_are_listed_for_the_report_on_those_that_never_matched():
    patterns = parse("module in ('a.*', 'b') and param != '*.bias' and module is not None").name_patterns
    assert sorted(patterns) == [("module", "a.*"), ("module", "b"), ("param", "*.bias")]


def test_a_condition_travels_to_a_worker():
    assert pickle.loads(pickle.dumps(parse("tensor: nan"))).holds(Facts(nan=True))


def test_examples_and_presets_are_clean_conditions():
    for word in WORDS.values():
        assert word.name in parse(word.example).words
    for text in [*PRESETS.values(), *(word.example for word in WORDS.values())]:
        assert parse(text).warnings == ()


def test_every_name_that_torch_has_for_a_dtype_is_understood():
    for name, value in vars(torch).items():
        if isinstance(value, torch.dtype) and name != "bit":
            assert f"torch.{dtypes.canonical(name)}" == str(value)


def test_a_dtype_is_shortened_as_a_tensors_row_shows_it():
    for name in dtypes.NAMES:
        assert dtypes.short_name(name) == dtype_name(getattr(torch, name))


@pytest.mark.parametrize(
    ("typed", "condition"),
    [
        ("tensor: absmax > 1", "absmax > 1"),
        (" Tensor :nan", "nan"),
        (" NaN ", "nan"),
        ("nan(x)", None),
        ("tensor.sum() > 1", None),
    ],
)
def test_the_gutter_tells_tensor_conditions_from_python(typed, condition):
    assert tensor_condition(typed) == condition
