"""Emacs with dap-mode, set up as the manual says."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.editor,
    pytest.mark.slow,
    pytest.mark.skipif(shutil.which("emacs") is None, reason="needs Emacs with dap-mode"),
]

MANUAL = Path(__file__).parents[2] / "docs" / "editors.md"
SCRIPT = """\
import torch

weight = torch.ones(2, 3, requires_grad=True)
for scale in (1, 1000):
    variance = (weight * scale).exp()
    variance.sum().backward()
"""


def test_emacs_stops_at_a_gutter_condition_and_then_at_the_harm(tmp_path):
    setup, script = tmp_path / "init.el", tmp_path / "train.py"
    setup.write_text("".join(re.findall(r"```elisp\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)))
    script.write_text(SCRIPT)
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    session = Path(__file__).with_name("emacs_session.el")
    ended = subprocess.run(
        ["emacs", "--batch", "-l", session, setup, script, "5"],
        env=os.environ | {"HOME": str(tmp_path), "PATH": path, "LC_ALL": "C.UTF-8"},
        input="tensor: op == 'exp' and inf\n",
        capture_output=True,
        encoding="utf-8",
    )
    assert ended.returncode == 0, ended.stderr
    in_gutter, at_harm = json.loads(ended.stdout.splitlines()[-1])
    assert in_gutter == {"line": 5, "reason": "breakpoint", "value": "1000"}
    assert (at_harm["line"], at_harm["reason"]) == (6, "exception")
    assert at_harm["value"].startswith("f32[2,3] +Inf×6")
    assert "It began at" in ended.stderr
