import sys
import zipfile

import pytest

from tests.editors.code_server import run

pytestmark = [pytest.mark.editor, pytest.mark.slow]


@pytest.fixture(scope="module")
def unpacked(vsix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(vsix) as archive:
        archive.extractall(folder)
    return folder / "extension"


def test_it_carries_small_dependencies_each_with_its_licence_and_no_torch(unpacked):
    carried = {folder.name.split("-")[0]: folder for folder in unpacked.glob("bundled/*.dist-info")}
    assert carried.keys() == {"attrs", "cattrs", "debugpy", "lsprotocol", "pygls", "typing_extensions"}
    assert [name for name, folder in carried.items() if not any(folder.rglob("LICENSE*"))] == []
    assert "vscode-languageclient" in (unpacked / "dist" / "third-party-licences.txt").read_text()
    assert "MIT" in (unpacked / "LICENSE.txt").read_text()


@pytest.mark.parametrize("subcommand", ["adapter", "lsp"])
def test_its_servers_run_on_the_standard_library_alone(unpacked, subcommand):
    assert f"torch-dap {subcommand}" in run([sys.executable, "-I", "-S", unpacked / "bundled", subcommand, "--help"])


def test_it_has_debugpy_s_speed_ups_for_each_python_and_platform(unpacked):
    endings = ("cpython-{}-x86_64-linux-gnu.so", "cpython-{}-darwin.so", "cp{}-win_amd64.pyd")
    expected = {f"pydevd_cython.{ending.format(python)}" for ending in endings for python in (311, 312, 313)}
    assert {file.name for file in unpacked.rglob("pydevd_cython.*")} == expected
