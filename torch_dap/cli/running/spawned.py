"""Run by path in a spawned child, with `settings` among its globals. Nothing here may fail the child."""

import os
import sys
from importlib import import_module

if __name__ == "__spawned__":
    _path_before = list(sys.path)
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(__file__)))))
    try:
        import_module("torch_dap.cli.running.session").join(globals()["settings"])
    except Exception as error:
        print(f"torch-dap: process {os.getpid()} goes unwatched: {error!r}", file=sys.stderr)
    finally:
        sys.path[:] = _path_before
