"""Fill `bundled/` with the Python that the .vsix carries. The extension runs it as `python bundled SUBCOMMAND`."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import product
from pathlib import Path

EXTENSION = Path(__file__).resolve().parents[1]
PROJECT = EXTENSION.parent
BUNDLE = EXTENSION / "bundled"
WHEELS = EXTENSION / ".wheels"

PYTHONS = ("3.11", "3.12", "3.13")
# debugpy runs anywhere as plain Python, but traces faster with its compiled modules. Their file names carry the
# interpreter and the platform, so they can all lie side by side.
SPEED_UP_PLATFORMS = ("manylinux_2_34_x86_64", "macosx_15_0_universal2", "win_amd64")
BUILD_LEFTOVERS = (".c", ".cpp", ".h", ".hpp", ".pdb", ".pxd", ".pyx")


def requirement(name: str) -> str:
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return next(str(text) for text in project["dependencies"] if text.startswith(name))


def download(requirement: str, platform: str, python: str) -> list[Path]:
    """The wheels of a requirement and of all that it needs, fetched once."""
    folder = WHEELS / sha256(f"{requirement} {platform} {python}".encode()).hexdigest()[:16]
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        target = ["--only-binary=:all:", f"--platform={platform}", f"--python-version={python}"]
        command = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={partial}", *target, requirement]
        pip = subprocess.run(command, capture_output=True, text=True)
        if pip.returncode:
            sys.exit(f"Could not download {requirement} for Python {python} on {platform}:\n{pip.stderr}")
        partial.rename(folder)
    return sorted(folder.glob("*.whl"))


def unpack(wheels: list[Path], wanted: Callable[[str], bool]) -> None:
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(BUNDLE, [name for name in archive.namelist() if wanted(name)])


def is_speed_up(name: str) -> bool:
    return ".cp3" in name or ".cpython-3" in name


def main() -> None:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    shutil.copytree(PROJECT / "torch_dap", BUNDLE / "torch_dap", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(PROJECT / "LICENSE", EXTENSION)
    (BUNDLE / "__main__.py").write_text('import runpy\n\nrunpy.run_module("torch_dap", run_name="__main__")\n')
    # Each wheel's dist-info folder comes along, and with it the licence.
    for name in ("debugpy", "pygls"):
        wheels = download(requirement(name), "any", PYTHONS[0])
        unpack(wheels, lambda file: not file.endswith(BUILD_LEFTOVERS) and not is_speed_up(file))
    with ThreadPoolExecutor(max_workers=3) as pool:
        targets = product(SPEED_UP_PLATFORMS, PYTHONS)
        for wheels in pool.map(lambda target: download(requirement("debugpy"), *target), targets):
            unpack(wheels, is_speed_up)


if __name__ == "__main__":
    main()
