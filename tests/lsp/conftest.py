import pytest_asyncio

from tests.lsp.editor import Editor


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def editor(tmp_path_factory):
    async with Editor.started(tmp_path_factory.mktemp("cache")) as started:
        yield started
