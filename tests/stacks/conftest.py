import contextlib
import shutil

import pytest
from playwright.async_api import async_playwright

from tests import rig
from tests.stacks.stage import Stage


@pytest.fixture(scope="package")
def stage(server_url):
    with rig.open_folder() as folder, contextlib.closing(Stage(folder, server_url)) as stage:
        yield stage


@pytest.fixture
def ledger(stage):
    return stage.ledger


@pytest.fixture
async def api(stage):
    return await stage.fastapi()


@pytest.fixture
async def untuned(stage, api):
    return await stage.proxy(api)


@pytest.fixture
async def relay():
    """`await relay(server)` is a rig.Link to it; `lossy` loses the answer to its first POST."""
    async with contextlib.AsyncExitStack() as cleanup:

        async def relay(server, *, lossy=False):
            link = await cleanup.enter_async_context(rig.Link(("127.0.0.1", server.port)))
            if lossy:
                link.lose_answer(b"POST /")
            return link

        yield relay


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield await browser.new_page()
        await browser.close()
