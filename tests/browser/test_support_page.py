"""The example service's page, as a customer sees it."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

from playwright.sync_api import expect

from tests.support.programs import ROOT


def test_events_arrive_and_a_reload_mid_turn_repeats_no_write(inprocess, page, tmp_path):
    command = [sys.executable, ROOT / "examples/support_service.py", "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as service:
        address = re.search(r"http\S+", service.stdout.readline())[0]
        page.goto(address)
        rows = page.locator("tr", has_text=re.compile("^(refund|ask_billing)"))
        expect(rows.filter(has_text="Running: waiting for the bank")).to_be_visible()
        page.reload()
        expect(rows.filter(has_text="Refunded 80 euros.")).to_be_visible()
        expect(page.locator("#status")).to_contain_text("A voucher needs a member of staff.")
        page.get_by_role("button").click()
        expect(rows.filter(has_text="Granted a voucher of 10 euros.")).to_be_visible()

        page.goto(address.replace("acme", "globex"))
        expect(page.locator("#status")).to_have_text("Done.")
        expect(rows).to_have_count(1)  # this tenant has no billing agent
        with closing(sqlite3.connect(next(tmp_path.glob("*/shop.db")))) as database:
            paid = database.execute("select customer, what from payments").fetchall()
    assert sorted((who.partition(":")[0], what) for who, what in paid) == [
        ("acme", "refund"),
        ("acme", "voucher"),
        ("globex", "refund"),
    ]
