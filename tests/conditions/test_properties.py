"""Property tests of the parser, with plain Python and regular expressions as references."""

import re
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from tests.conditions.facts import Facts
from tests.conditions.fuzzing import seeded
from torch_dap.conditions import WORDS, ConditionError, complete, parse, shapes
from torch_dap.conditions.analysis import PLACE_WORDS

ATOMS = [*WORDS, "0", "-1", "1e999", "2j", "None", "...", "True", "'mm'", "'2:9'", "'b 3'", "b''", "f16", "i", "()"]
FORMS = [
    *(f"{{}} {operator} {{}}" for operator in ("and", "or", "==", "!=", "<", ">=", "in", "not in", "is", "|", "/")),
    *("not {}", "-{}", "({})", "({}, {})", "[*{}]", "{{{}}}", "{{{}: {}}}", "{}[{}]", "{}[{}:]", "{}.real", "{}({})"),
    *("within({}, {})", "max({}, key={})", "{} if {} else {}", "any({} for i in {} if {})", "[{} for {} in {}]"),
]


def combine(forms, parts):
    return st.builds(lambda form, *filling: form.format(*filling), st.sampled_from(forms), parts, parts, parts)


expressions = st.recursive(st.sampled_from(ATOMS), lambda parts: combine(FORMS, parts), max_leaves=15)
any_text = st.one_of(
    expressions,
    st.text(st.characters(), max_size=30),
    st.builds(lambda text, at, stray: text[:at] + stray + text[at:], expressions, st.integers(0, 30), st.characters()),
)

# These mean in plain Python what they mean as conditions, so Python is the reference.
plain_tests = st.one_of(
    st.sampled_from(["nan", "new_nan", "new_inf", "op == 'mm'", "phase != 'forward'", "shape[1] > 1", "6 / rank > 3"]),
    st.builds(
        "{} {} {}".format,
        st.sampled_from(["step", "step", "rank", "ndim", "absmax", "2", "1 < step"]),
        st.sampled_from(["<", "<=", "==", "!=", ">=", ">"]),
        st.sampled_from(["0", "2", "2.5", "-1", "step", "ndim"]),
    ),
    st.sampled_from(["step in (2, 3)", "step not in [1, rank]", "address == '2:1'"]),
)
plain_conditions = st.recursive(
    plain_tests, lambda parts: combine(["({} and {})", "({} or {})", "({} and {} and {})", "(not {})"], parts)
)
plain_facts = st.fixed_dictionaries(
    {
        **dict.fromkeys(["nan", "new_nan", "new_inf"], st.booleans()),
        **dict.fromkeys(["step", "rank", "ndim", "absmax"], st.integers(0, 4)),
        "op": st.sampled_from(["mm", "exp"]),
        "phase": st.sampled_from(["forward", "backward"]),
        "shape": st.sampled_from([(), (2, 1), (2, 2)]),
    }
).map(lambda values: values | {"address": f"{values['step']}:1"})


@seeded
@given(any_text)
def test_any_text_is_parsed_or_refused_with_a_column_inside_it(text):
    try:
        condition = parse(text)
    except ConditionError as error:
        assert 1 <= error.column <= len(text) + 1
    else:
        assert parse(condition.text) == condition


@seeded
@given(any_text, st.integers(0, 40))
def test_a_completion_replaces_only_the_word_being_typed(text, offset):
    for offer in complete(text, offset):
        assert offer.label.strip("'").startswith(text[offer.start : offset].lower())


@seeded
@given(plain_conditions, plain_facts)
def test_reordering_and_shortcuts_agree_with_python(text, values):
    condition = parse(text)
    place = Facts(**values)
    could_hold = condition.could_hold(place)
    assert set(place.read) <= PLACE_WORDS
    expected = None
    with suppress(IndexError, ZeroDivisionError):
        expected = bool(eval(text, dict(values)))
    if expected is not None:
        assert condition.holds(Facts(**values)) == expected
    if expected:
        assert could_hold
        assert values["step"] >= condition.first_step
        assert values["new_nan"] or values["new_inf"] or not condition.needs_birth


@seeded
@given(
    st.lists(st.integers(1, 2), max_size=4),
    st.lists(st.sampled_from(["1", "2", "_", "a", "b", "..."]), max_size=4).filter(lambda p: p.count("...") < 2),
)
def test_a_shape_pattern_matches_as_its_regular_expression_does(shape, pattern):
    expression = ""
    for index, size in enumerate(pattern):
        named = f"(?P={size})" if size in pattern[:index] else f"(?P<{size}>.)"
        expression += named if size.isalpha() else {"_": ".", "...": ".*"}.get(size, size)
    expected = re.fullmatch(expression, "".join(map(str, shape))) is not None
    assert shapes.matches(shape, shapes.pattern_of(" ".join(pattern))) == expected
