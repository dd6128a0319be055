import os
import shlex
import subprocess
import sys

import pytest

from tests.support.programs import marked, python, run, write

INTROSPECTION = """\
import sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(sys.modules["__main__"].__dict__ is globals(), "torch" in sys.modules)
"""

TRAINING = """
    weight = nn.Parameter(torch.tensor([1.0]))
    optimizer = torch.optim.SGD([weight], 0.6)
    for step in range(4):
        optimizer.zero_grad()
        loss = weight.log().sum()  # ORIGIN
        loss.backward()
        optimizer.step()
    print("finished")
    """


@pytest.mark.parametrize(
    "command",
    [
        ["sub/show.py", "--json", "-m", "é x"],
        ["link.py"],
        ["-m", "sub.show", "--steps", "1"],
        ["sub", "a"],
        ["-m", "sub"],
    ],
    ids=" ".join,
)
def test_the_program_sees_what_plain_python_shows_it(tmp_path, command):
    (tmp_path / "sub").mkdir()
    for name in ("show.py", "__main__.py"):
        (tmp_path / "sub" / name).write_text(INTROSPECTION)
    (tmp_path / "link.py").symlink_to(tmp_path / "sub" / "show.py")
    result = run(tmp_path, *command)
    assert (result.status, result.stdout) == (0, python(*command, cwd=tmp_path, cold=True).stdout), result.stderr


@pytest.mark.parametrize("source", ["raise SystemExit(7)", "raise SystemExit('why')", "def f(): 1 / 0\nf()", "def ("])
def test_the_program_ends_as_it_would_have(tmp_path, source):
    (tmp_path / "end.py").write_text(source)
    result, plain = run(tmp_path, "end.py"), python("end.py", cwd=tmp_path, cold=True)
    assert (result.status, result.stderr) == (plain.status, plain.stderr)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["missing.py"], "cannot open missing.py"),
        (["-m", "missing"], "no module named missing"),
        (["--break-on", "absmx > 1", "ok.py"], "absmax"),
        (["--steps", "a:b", "ok.py"], "slice"),
        (["--root", "nowhere", "ok.py"], "no such folder"),
        (["--json", "nowhere/hits", "ok.py"], "cannot write"),
        (["--check", "step", "--break-on", "new_nan", "ok.py"], "sees no operations"),
    ],
)
def test_a_wrong_call_gets_one_sentence_and_runs_nothing(tmp_path, arguments, words):
    (tmp_path / "ok.py").write_text("print('ran')")
    result = run(tmp_path, *arguments)
    assert (result.status, result.stdout) == (2, "")
    assert words in result.stderr and len(result.stderr.splitlines()) == 1


def test_except_exception_cannot_swallow_the_stop_and_finally_still_runs(tmp_path):
    body = """
        try:
            torch.tensor(-1.0).log().item()
        except Exception:
            print("swallowed")
        finally:
            print("cleaned up", torch.ones(1).sum().item())
        print("went on")
        """
    result = run(tmp_path, write(tmp_path, body))
    assert (result.status, result.stdout) == (3, "cleaned up 1.0\n")
    assert "\x1b[" not in result.stderr


@pytest.mark.parametrize(("decorator", "caught"), [("@torch.jit.script", "Exception"), ("", "BaseException")])
def test_a_stop_that_is_dropped_comes_again(tmp_path, decorator, caught):
    body = f"""
        {decorator}
        def work(x):
            return x.log().argmax()
        for _ in range(2):
            try:
                work(-torch.ones(2))
            except {caught}:
                pass
        print("went on")
        """
    result = run(tmp_path, write(tmp_path, body))
    assert (result.status, result.stdout, len(result.hits)) == (3, "", 1), result.stderr


def test_odd_paths_and_sources_saved_on_windows_are_reported_whole(tmp_path):
    source = "import torch\na = torch.zeros(1) / 0  # torch-dap: ignore\na.item()\né = torch.zeros(1) / 0\né.item()\n"
    (tmp_path / "mes modèles").mkdir()
    (tmp_path / "mes modèles/à b.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "link").symlink_to(tmp_path / "mes modèles")
    result = run(tmp_path, "--root", "mes modèles", "link/à b.py")
    assert "It began at link/à b.py:4:  é = torch.zeros(1) / 0\n" in result.hits[0]["message"]


def test_keep_going_reports_every_hit_and_finishes(tmp_path):
    path = write(tmp_path, TRAINING)
    result = run(tmp_path, "--keep-going", "--break-on", "harm", "--break-on", "new_nan", path)
    assert (result.status, result.stdout) == (3, "finished\n")
    assert [(hit["condition"], hit["step"]) for hit in result.hits] == [("new_nan", 2), ("harm", 2)]
    assert result.hits[1]["origin"] == {
        "file": str(path),
        "line": marked(path)[0],
        "op": "log",
        "phase": "forward",
        "module": None,
        "address": "2:1",
    }


@pytest.mark.slow
def test_each_hint_is_a_command_that_leads_on_to_the_line(tmp_path):
    path = write(tmp_path, TRAINING, "my train.py")
    by_step = run(tmp_path, "--check=step", path, "--its-own", "argument")
    assert (by_step.status, by_step.hits[0]["origin"]) == (3, None)
    by_operation = python(*shlex.split(by_step.stderr.split("Find the line with: ")[1])[1:], cwd=tmp_path)
    assert f"It began at my train.py:{marked(path)[0]}" in by_operation.stderr
    live = run(tmp_path, *shlex.split(by_operation.stderr.split("Stop there live with: ")[1]), path)
    assert [live.hits[0]["at"]["line"]] == marked(path)


def test_patterns_that_never_matched_are_reported_at_the_end(tmp_path):
    body = """
        def main():
            model = nn.Sequential()
            model.encoder = nn.Linear(2, 1)
            model(torch.ones(2)).backward()
        main()
        """
    right = ["--break-on=nan and module == 'enc*'", "--in-module=encoder", "--include=program.py", "--root=."]
    wrong = ["--break-on=grad_norm > 9 and param == 'encoder.wieght'", "--in-module=encodr", "--exclude=*/metrcs/*"]
    result = run(tmp_path, *right, *wrong, write(tmp_path, body))
    assert (result.status, result.stderr.splitlines()) == (
        0,
        [
            "torch-dap: the pattern 'encoder.wieght' never matched a parameter; did you mean 'encoder.weight'?",
            "torch-dap: the pattern 'encodr' never matched a module; did you mean 'encoder'?",
            "torch-dap: the scope's exclude '*/metrcs/*' never matched a file or Python module of the program",
        ],
    )


def test_an_assertion_that_finds_a_nan_is_traced_back(tmp_path):
    path = write(tmp_path, "x = torch.zeros(2) / 0  # ORIGIN\nassert not x.isnan().any()\n")
    result = run(tmp_path, path)
    assert (result.status, [result.hits[0]["origin"]["line"]]) == (3, marked(path))
    assert "AssertionError" in result.stderr


def test_shapes_that_do_not_fit_are_shown_under_the_program_s_own_traceback(tmp_path):
    result = run(tmp_path, write(tmp_path, "torch.ones(2, 3) @ torch.ones(4, 5)\n"))
    assert result.status == 1 and "torch_dap" not in result.stderr
    assert "f32[2,3] all 1" in result.stderr and "f32[4,5] all 1" in result.stderr


def test_a_hit_in_a_thread_ends_a_program_that_waits_for_it(tmp_path):
    body = """
        import queue, threading
        answers = queue.Queue()
        threading.Thread(target=threading.Event().wait).start()
        threading.Thread(target=lambda: answers.put(torch.tensor(-1.0).log().item())).start()
        print(answers.get())
        """
    result = run(tmp_path, write(tmp_path, body))
    assert (result.status, result.stdout, len(result.hits)) == (3, "", 1)
    assert "Traceback" not in result.stderr


def test_threads_that_hit_at_once_lose_no_hit(tmp_path):
    body = """
        import threading
        gate = threading.Barrier(4)
        def work():
            for _ in range(50):
                gate.wait()
                torch.ones(2).cumsum(0)
        for _ in range(4):
            threading.Thread(target=work).start()
        """
    result = run(tmp_path, "--keep-going", "--break-on", "op == 'cumsum'", write(tmp_path, body))
    assert (result.status, len({hit["origin"]["address"] for hit in result.hits})) == (3, 200)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.long
def test_a_terminal_gets_colour(tmp_path):
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "torch_dap", "run", write(tmp_path, "torch.tensor(-1.0).log().item()")]
    with open(reader, "rb", buffering=0) as screen, open(terminal, "wb") as stderr:
        subprocess.run(command, stderr=stderr, env={**os.environ, "TERM": "xterm", "NO_COLOR": ""})
        assert b"\x1b[1;31mNaN was read" in screen.read(4096)


def test_a_hit_in_an_exit_handler_sets_the_status(tmp_path):
    path = write(tmp_path, "import atexit\natexit.register(lambda: print(torch.tensor(-1.0).log().item()))")
    result = run(tmp_path, path)
    assert (result.status, len(result.hits), "Traceback" in result.stderr) == (3, 1, False)


def test_steps_that_never_came_are_reported_at_the_end(tmp_path):
    path = write(tmp_path, "import torch_dap\nfor _ in range(3): torch_dap.step()")
    result = run(tmp_path, "--steps", "100:", "--break-on", "address == '9:1'", "--break-on", "nan and step > 1", path)
    assert "ended in step 3, before the scope's steps '100:'" in result.stderr
    assert ("9:1" in result.stderr, "step > 1" in result.stderr) == (True, False)


@pytest.mark.parametrize(("options", "copies"), [((), 0), (("--record-failure", "failure"), 2)])
def test_operands_are_copied_only_where_someone_can_look_at_them(tmp_path, options, copies):
    body = """
        import gc
        torch.full((7, 11), -1.0).sqrt()
        print(sum(type(each) is torch.Tensor and each.shape == (7, 11) for each in gc.get_objects()))
    """
    with_us = run(tmp_path, "--check", "op", *options, write(tmp_path, body))
    assert with_us.stdout == f"{copies}\n", with_us.stderr
