"""Each kind of mistake, made while operations are watched, and made late enough that calls have to run again."""

import gc
import traceback

import pytest

from tests.errors.mistakes import LATE, MISTAKES, written
from tests.support.older_torch import skip_unless_saved_tensors_show
from tests.support.programs import execute, marked, watching
from torch_dap.engine.core import get_engine


def failure(path):
    with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)) as raised:
        execute(path)
    return raised.value


def frames(error):
    return [(frame.filename, frame.name) for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize(("check", "step"), [("op", 2), ("auto", LATE)], ids=["watched", "rewound"])
@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.sampled(9)
def test_the_help_names_the_cause_and_leaves_the_error_as_it_was(tmp_path, request, name, check, step):
    path = written(tmp_path, name, step)
    if name.startswith("memory"):  # The help counts every tensor in the process, so those of earlier tests are hidden.
        skip_unless_saved_tensors_show()
        gc.collect()
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    with watching("harm", check=check):
        error = failure(path)
        get_engine().explain_exception(error, adds_note=True)
    (note,) = error.__notes__
    expected = [*MISTAKES[name][1], *(f"program.py:{line}" for line in marked(path, "CAUSE"))]
    assert [each for each in expected if each not in note] == [], note
    assert note.startswith(f"torch-dap (step {step + (name == 'in place, by an optimizer')}): ")
    plain = failure(path)
    assert (type(error), error.args, frames(error)) == (type(plain), plain.args, frames(plain))
