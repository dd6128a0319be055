"""The folder of observations stays small, and processes do not lose each other's facts."""

import os
import time

import pytest

from torch_dap.lsp.last_run import LastRun
from torch_dap.observations import cache
from torch_dap.observations.records import Finding, Observations, Sighting, SourceRecord, fingerprints_of

LINES = ["a = f()", "b = g()"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def write(program, *, started, line=1, label="f32[]", rank=0, findings=()):
    sightings = {line: Sighting(line, label, label, "mm", None, 0)}
    record = SourceRecord(fingerprints_of(LINES), sightings, {finding.line: finding for finding in findings})
    cache.OwnFile(cache.folder(), program).write(Observations(started, started + 5, rank, {"/model.py": record}))


def observed():
    last_run = LastRun(lambda path: LINES, pytest.fail)
    last_run.refresh()
    return last_run.of("/model.py", LINES)


def labels():
    return {row: sighting.type_and_shape for row, sighting in observed().sightings.items()}


def test_ranks_are_merged_and_the_lowest_speaks_first():
    now = time.time() - 10
    write("train.py", started=now + 1, rank=1, label="of rank 1")
    write("train.py", started=now, rank=0, label="of rank 0")
    write("train.py", started=now + 2, rank=2, label="of rank 2", line=2)
    assert labels() == {0: "of rank 0", 1: "of rank 2"}


def test_the_last_program_to_run_a_file_speaks_for_it():
    write("train.py", started=100, line=1)
    write("evaluate.py", started=200, line=2)
    assert labels() == {1: "f32[]"}
    assert len(os.listdir(cache.folder())) == 2


def test_a_rerun_removes_the_files_of_the_run_before():
    write("train.py", started=100)
    write("train.py", started=time.time() + 1)
    assert len(os.listdir(cache.folder())) == 1


def test_many_programs_leave_a_bounded_number_of_files():
    for number in range(cache.MAX_FILES + 5):
        write(f"{number}.py", started=100)
    assert len(os.listdir(cache.folder())) == cache.MAX_FILES


def test_endless_workers_add_a_file_only_for_a_finding():
    for _ in range(cache.MAX_FILES_OF_PROGRAM + 5):
        write("train.py", started=100)
    write("train.py", started=100, findings=[Finding(2, "NaN", True, "log", "forward", None, None, None)])
    assert len(os.listdir(cache.folder())) == cache.MAX_FILES_OF_PROGRAM + 1
    assert list(observed().findings) == [1]
