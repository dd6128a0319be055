import contextlib
import json
import os
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from torch_dap import Trace

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
QUESTIONS = [
    ["info"],
    ["log", "--fields", "address,stack,producers,inputs,output,code", "--json"],
    ["stat", "--json"],
    ["compare", "--json"],
    ["prof", "--json"],
    ["check", "--break-on", "harm", "--break-on", "absmax > 5"],
    ["diff", "--ranks", "0", "0"],
    ["graph", "--harm"],
]


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "trace")


def alter(folder, statements):
    with contextlib.closing(sqlite3.connect(folder / "rank0.sqlite")) as index:
        index.executescript(statements)


def refusal(ask, folder, *question):
    result = ask(*(question or ["info"])[:1], folder, *question[1:])
    assert result.returncode == 2, result
    return result.stderr


def test_format_1_still_opens():
    """Never record the fixture again: it stands for the traces that users have."""
    trace = Trace(FORMAT_1)
    assert (trace.steps, trace.ranks, trace.modules) == ([0, 1, 2], [0], ["", "0", "1"])
    birth, harm = trace.check("harm", "new_nan")
    assert (birth["condition"], harm["condition"], harm["step"]) == ("new_nan", "harm", 2)
    assert birth["origin"] == harm["origin"]
    assert (harm["origin"]["file"], harm["origin"]["line"], harm["origin"]["op"]) == ("/example/train.py", 8, "log")
    (log,) = trace.operations("forward/log", step=2)
    assert log.code == "loss = (model(x) + 3 - 2 * step).log().mean()"
    assert (log.inputs[0].producer.op, log.outputs[0].nan_count) == ("sub", 4)
    assert log.inputs[0].load().max().item() == log.inputs[0].max
    assert len(list(trace.log("gradient/0/weight"))) == 3


def test_reading_a_finished_trace_writes_nothing(copy, ask):
    before = {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]}
    assert [ask(verb, copy, *rest).returncode for verb, *rest in QUESTIONS] == [0, 0, 0, 0, 0, 3, 0, 0]
    assert {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]} == before


def test_what_a_later_version_may_add_is_ignored(copy):
    alter(copy, "CREATE TABLE later (a); ALTER TABLE tensors ADD COLUMN b; ALTER TABLE meta ADD COLUMN c;")
    assert Trace(copy).check() == Trace(FORMAT_1).check()


def test_what_is_no_trace_is_named_as_such(ask, tmp_path):
    assert "no such folder" in refusal(ask, tmp_path / "missing")
    assert "it has no torch-dap-trace.json" in refusal(ask, tmp_path)
    assert "it is a file" in refusal(ask, FORMAT_1 / "rank0.sqlite")


def test_a_newer_format_asks_for_an_upgrade(copy, ask):
    (copy / "torch-dap-trace.json").write_text(json.dumps({"format": "torch-dap-trace", "version": 2}))
    assert "newer format 2" in refusal(ask, copy)


@pytest.mark.parametrize(
    ("name", "keep"),
    [("torch-dap-trace.json", 9), ("rank0.sqlite", 0), ("rank0.sqlite", 50), ("rank0.sqlite", 20_000)],
)
def test_a_file_that_was_cut_short_is_named(copy, ask, name, keep):
    os.truncate(copy / name, keep)
    assert f"{name} is damaged" in refusal(ask, copy)


def test_a_missing_index_is_named(copy, ask):
    (copy / "rank0.sqlite").unlink()
    assert "no index" in refusal(ask, copy)


@pytest.mark.parametrize(("damage", "cause"), [(Path.unlink, "is missing"), (lambda p: os.truncate(p, 20), "damaged")])
def test_damaged_values_are_named(copy, ask, damage, cause):
    for path in copy.rglob("*.safetensors"):
        damage(path)
    assert cause in refusal(ask, copy, "log", "--values")


@pytest.mark.parametrize(
    "statements",
    [
        "UPDATE frames SET caller = id",
        "DELETE FROM sites",
        "DELETE FROM layouts",
        "DELETE FROM hits",
        "UPDATE layouts SET shape = '{'",
        "UPDATE tensors SET max = 'text'",
        "UPDATE tensors SET flags = NULL",
        "UPDATE tensors SET producer = 'x'",
        "UPDATE events SET inputs = '[[0, 0], [-1, 0]]'",
        "UPDATE events SET inputs = '7'",
        "UPDATE events SET step = '../..'",
        "UPDATE events SET duration = 'x', number = 'y'",
        "UPDATE steps SET first = '1 OR 1'",
        "UPDATE hits SET hit = '[]'",
        "UPDATE files SET source = x'ff', size = 'x'",
        "UPDATE meta SET value = '[1]'",
    ],
)
def test_rows_that_make_no_sense_give_a_message_or_an_answer(copy, ask, statements):
    alter(copy, statements)
    for verb, *rest in QUESTIONS:
        result = ask(verb, copy, *rest)
        assert result.returncode != 2 or "damaged" in result.stderr or verb in ("compare", "diff", "graph"), result


def test_flipped_bytes_give_a_message_or_an_answer(copy, ask):
    whole, chance = (copy / "rank0.sqlite").read_bytes(), random.Random(0)
    refused = 0
    for _ in range(25):
        damaged = bytearray(whole)
        for _ in range(30):
            damaged[chance.randrange(len(whole))] = chance.randrange(256)
        (copy / "rank0.sqlite").write_bytes(damaged)
        refused += sum(ask(verb, copy, *rest).returncode == 2 for verb, *rest in QUESTIONS)
    assert refused


def test_a_view_in_place_of_a_table_is_not_run(copy, ask):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i AS key, i AS value FROM n"
    alter(copy, f"DROP TABLE meta; CREATE VIEW meta AS {endless}")
    assert "no plain table 'meta'" in refusal(ask, copy)


@pytest.mark.parametrize("name", ["torch-dap-trace.json", "rank0.sqlite", "rank0.values", "rank0.values/2"])
def test_a_link_out_of_the_folder_is_not_followed(copy, ask, tmp_path, name):
    (copy / name).rename(tmp_path / "outside")
    (copy / name).symlink_to(tmp_path / "outside")
    assert "is a link" in refusal(ask, copy, "log", "--values")


def test_a_condition_that_a_trace_holds_is_never_run(copy, ask, tmp_path):
    code = f"torch.save(1, '{tmp_path / 'ran'}')"
    with contextlib.closing(sqlite3.connect(copy / "rank0.sqlite")) as index, index:
        index.execute("UPDATE meta SET value = ? WHERE key = 'options'", [json.dumps({"values": [code]})])
        index.execute("UPDATE hits SET hit = json_set(hit, '$.condition', ?)", [code])
    assert code in ask("info", copy).stdout
    assert ask("check", copy).returncode == 3
    assert not (tmp_path / "ran").exists()


def test_values_over_the_memory_limit_are_not_loaded(copy, ask):
    for path in copy.rglob("*.safetensors"):
        os.truncate(path, 40_000_000)
    assert "memory limit" in refusal(ask, copy, "log", "--values", "--memory-limit", "60MB")
