import pytest

from tests.editors.code_server import build_vsix, is_installed


@pytest.fixture(scope="session")
def vsix(tmp_path_factory):
    if not is_installed():
        pytest.skip("VS Code is not installed: run tests/editors/install.sh")
    return build_vsix(tmp_path_factory.mktemp("vsix"))
