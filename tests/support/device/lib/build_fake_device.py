"""Compiles the imitation device once for each environment. Run as a script, it does so ahead of the tests."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("fake_device.cpp")


def library():
    """Does not import torch, which would take a third as long as compiling does."""
    digest = hashlib.sha1(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:10]
    path = Path(sys.prefix, "fake-device", f"{digest}.so")
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            torch = Path(importlib.util.find_spec("torch").origin).parent
            partial = path.with_suffix(".partial")
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            compiler += [f"-I{sys.prefix}/include"]  # Where conda's torch has its headers.
            subprocess.run([*compiler, SOURCE, "-o", partial, *linking], check=True)
            partial.rename(path)
    return path


if __name__ == "__main__":
    library()
