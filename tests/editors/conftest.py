import os

import pytest

from tests.editors.code_server import build_vsix, is_installed


@pytest.fixture(scope="session")
def vsix(tmp_path_factory):
    if not is_installed():
        pytest.skip("VS Code is not installed: run tests/editors/install.sh")
    folder = tmp_path_factory.getbasetemp()
    return build_vsix(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder)  # Workers share one.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Leaves a picture of the window as each test left it, in pytest's temporary folder."""
    try:
        return (yield)
    finally:
        if vscode := item.funcargs.get("vscode"):
            vscode.page.screenshot(path=vscode.profile.with_name(f"{item.name}.png"))
