import pytest
from lsprotocol.types import DiagnosticSeverity
from pygls.exceptions import JsonRpcException

from torch_dap.conditions import parse

pytestmark = pytest.mark.asyncio(loop_scope="module")

LAUNCH = """{
  // "breakOn": "commented out"
  "version": "0.2.0",
  "configurations": [
    {"name": "é😀 // }", /* "breakOn": "no" */ "breakOn": ["harm", "module == \\"\\ud83d\\ude00\\" and absmx > 1",],
     "args": ["not a condition"], "scope": {"modules": ["encoder.*"]}, "type": "torch-dap",},
    {"type": "debugpy", "breakOn": "another debugger's"},
    {"type": "torch-dap", "breakOn": "dtype == flaot16", "record": {"folder": "a b", "values": ["stpe > 1"]}},
    {"type": "torch-dap", "breakOn": "${input:condition}"},
  ],
}
"""


async def marked(buffer):
    return [buffer.text_in(diagnostic.range) for diagnostic in await buffer.diagnostics()]


@pytest.mark.parametrize(
    "text",
    [LAUNCH, LAUNCH.replace("\n", "\r\n"), "\ufeff" + LAUNCH, LAUNCH[: LAUNCH.index("stpe > 1") + 8]],
    ids=["comments and trailing commas", "CRLF", "byte-order mark", "unfinished"],
)
async def test_mistakes_in_launch_json_are_marked_where_they_stand(editor, tmp_path, text):
    buffer = editor.open(tmp_path / "launch.json", text)
    assert await marked(buffer) == ["absmx", "flaot16", "stpe"]
    assert "did you mean 'absmax'?" in (await buffer.diagnostics())[0].message


async def test_launch_json_has_completion_and_hover_only_in_conditions(editor, tmp_path):
    buffer = editor.open(tmp_path / "launch.json", LAUNCH)
    assert await buffer.completions("and absm") == [("absm", "absmax"), ("absm", "absmin")]
    assert "has done harm" in await buffer.hover('["ha')
    assert await buffer.completions('"args": ["no') == []
    assert await buffer.hover('"scope": {"module') is None


@pytest.mark.parametrize(
    ("source", "marks"),
    [
        ('with torch_dap.guard("nan", "absmx > 1", modules="not one"): pass', ["absmx"]),
        ("import torch_dap as td\n@td.guard(\n  # why\n  'nan or '\n  'stpe > 1',\n)\ndef f(): pass", ["stpe"]),
        ("from torch_dap import (\n step,\n guard as g,\n)\ng('''nan and\n  rnak''')", ["rnak"]),
        ("from torch_dap import guard\nguard('op == \\'é😀\\' and max < inf')", ["inf"]),
        ("\x0c\ntorch_dap.guard(r'nann', lambda t: t.get('x y'))", ["nann"]),
        ('torch_dap.guard(f"absmax > {limit}", "absmax > " + limit, "absmax > %d" % 3)', []),
        ('# torch_dap.guard("absmx")\nnote = \'torch_dap.guard("absmx")\'', []),
        ('from locks import guard\nguard("my lock")\nself.guard("my lock")', []),
    ],
)
async def test_mistakes_in_guard_calls_are_marked_where_they_stand(editor, tmp_path, source, marks):
    assert await marked(editor.open(tmp_path / "train.py", source)) == marks


async def test_a_mended_condition_loses_its_error_and_keeps_its_warning(editor, tmp_path):
    buffer = editor.open(tmp_path / "train.py", "torch_dap.guard(\"op = 'linear'\")")
    assert [found.severity for found in await buffer.diagnostics()] == [DiagnosticSeverity.Error]
    buffer.change("torch_dap.guard(\"op == 'linear'\")")
    assert [found.severity for found in await buffer.diagnostics()] == [DiagnosticSeverity.Warning]


async def test_a_guard_call_is_completed_before_it_is_closed(editor, tmp_path):
    buffer = editor.open(tmp_path / "train.py", "with torch_dap.guard('zeros > 0.9 and phase == ba\n    train()\n")
    assert await buffer.completions("== ba") == [("ba", '"backward"')]
    assert "fraction of elements" in await buffer.hover("zer")


async def test_the_extension_can_check_a_gutter_condition_and_list_presets(editor):
    request = editor.client.protocol.send_request_async
    assert (await request("torchDap/checkCondition", {"text": "absmax > 1"})).error is None
    assert "column 9" in (await request("torchDap/checkCondition", {"text": "nan and stpe"})).error
    assert "breakOn" in (await request("torchDap/checkCondition", {"text": "grad_norm > 1"})).error
    assert "addmm" in (await request("torchDap/checkCondition", {"text": "op == 'linear'"})).warnings[0]
    with pytest.raises(JsonRpcException, match="'text'"):
        await request("torchDap/checkCondition", {"text": 3})
    assert {parse(preset["condition"]).event for preset in await request("torchDap/presets", {})} == {"operation"}
