import json
import os
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
TRAIN = PROGRAMS / "train.py"
COMMAND = [sys.executable, "-m", "torch_dap"]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}


def json_lines(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
