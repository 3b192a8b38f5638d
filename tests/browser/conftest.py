import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.batches import PATIENCE
from tests.support.programs import require

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    """A browser that resolves no name. It draws no timeline, which is slow without a GPU."""
    chromium = require("chromium", "Debian's chromium")
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-3d-apis"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def context(browser):
    """A profile that has signed in to the local server before."""
    context = browser.new_context(viewport={"width": 1600, "height": 1200})
    context.set_default_timeout(PATIENCE * 1000)
    secret = os.environ["PREFECT_API_AUTH_STRING"]
    context.add_init_script(f"localStorage.setItem('prefect-password', btoa('{secret}'))")
    return context


@pytest.fixture
def page(context):
    with context.new_page() as page:
        yield page
