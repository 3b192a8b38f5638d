"""A browser that has never seen the local server, and the links that toolsched hands out."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.batches import PATIENCE
from tests.support.programs import toolsched

TOOLS = """
from tests.support.images import picture
from toolsched import tool

@tool
def shot():
    return picture((40, 30))

@tool
def report():
    return "private " * 9000
"""


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1600, "height": 1200}) as fresh:
        fresh.set_default_timeout(PATIENCE * 1000)
        yield fresh.new_page()


def test_a_printed_link_opens_with_one_click_and_then_so_do_its_spills(page, api, tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)
    batch = json.dumps([{"id": name, "name": name} for name in ("shot", "report")])
    said = toolsched("run", "-", "--tools", tmp_path / "mine.py", input=batch).stdout
    link = re.search(r"Prefect UI: (\S+)", said)[1]
    plain = link.partition("?")[0]

    for refused in (plain, f"{plain}?token=wrong"):
        page.goto(refused)
        expect(page.get_by_text("answers only the user who started it")).to_be_visible()
    page.goto(link)
    page.get_by_role("tab", name="Artifacts").click()
    assert "token" not in page.url

    page.get_by_role("link", name="spill-report").click()
    page.get_by_role("link", name="Open the whole result").click()
    expect(page.locator("body > pre")).to_contain_text("private private")

    page.goto(plain)  # as a log has it
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="toolsched-summary").click()
    page.get_by_role("link", name=re.compile(r"^\d+\sbytes")).click()
    expect(page.locator("body > img")).to_have_js_property("naturalWidth", 40)
