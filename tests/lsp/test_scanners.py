"""Seeded property tests of the two scanners that find conditions."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tests.conditions.fuzzing import seeded
from torch_dap.lsp import guard_calls, launch_files

PIECES = [
    *"{}[](),:'\"\\#/* \n",
    '"breakOn"',
    "torch_dap.guard(",
    '"""',
    "nan",
    "\\u00e9",
    "\\ud83d",
    "\r\n",
    "r",
    "😀",
]


@seeded
@given(st.lists(st.text(), max_size=3), st.booleans())
def test_a_condition_is_read_as_json_reads_it(conditions, escape):
    conditions = [text for text in conditions if "${" not in text]
    found = launch_files.conditions_in(json.dumps({"breakOn": conditions}, ensure_ascii=escape))
    assert [literal.text for literal in found] == conditions


@seeded
@given(st.lists(st.text(), max_size=3), st.sampled_from([repr, ascii]))
def test_a_condition_is_read_as_python_reads_it(conditions, quote):
    found = guard_calls.conditions_in(f"torch_dap.guard({', '.join(map(quote, conditions))})")
    assert [literal.text for literal in found] == conditions


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_in_any_half_typed_file_each_character_has_its_place(text):
    for literal in launch_files.conditions_in('{"breakOn": ' + text) + guard_calls.conditions_in("guard(" + text):
        assert len(literal.offsets) == len(literal.text) + 1
        assert list(literal.offsets) == sorted(set(literal.offsets))
