"""The viewer, inside the local server and alone, and `toolsched spill cat`."""

import http.client
import os
import pty
import subprocess

import httpx
import pytest
from starlette.testclient import TestClient

from tests.support.batches import calls
from tests.support.images import picture
from tests.support.programs import TOOLSCHED, toolsched
from toolsched import Scheduler, SpillPolicy, tool
from toolsched.spill import locators
from toolsched.spill.store import Store
from toolsched.spill.viewer import viewer

# More than one chunk of the store, with a character across the seam.
TEXT = "<script>alert(1)</script>\x1b]0;title\x07\x1b[2J\r\n" + "€" * 3_000_000


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a stôre #1 [x] 100%")
    (folder / "runs").mkdir()
    (folder / "runs" / "0.jsonl").write_text("private")
    return folder


@pytest.fixture(scope="module")
def spills(store):
    tools = [tool(lambda: TEXT, name="text"), tool(lambda: b"\xff<html>", name="data")]
    scheduler = Scheduler(tools, spill=SpillPolicy(url=store), scope=None)
    return [result.spill for result in scheduler.execute(calls("text", "data"))]


@pytest.fixture(scope="module", params=["with the local server", "alone"])
def address(request, spills, store):
    if request.param != "alone":
        yield spills[0].url.partition("/v2/")[0]
        return
    env = os.environ | {"TOOLSCHED_SPILL__URL": str(store)}
    command = [*TOOLSCHED, "spill", "serve", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", env=env) as process:
        yield process.stdout.readline().split()[-1]
        process.terminate()


def name(spill):
    return locators.split(spill.locator)[1]


def test_text_is_served_whole_as_plain_text_and_binary_data_as_a_download(address, spills, api):
    text, data = (api.get(f"{address}/{name(each)}") for each in spills)

    assert (text.content, data.content) == (TEXT.encode(), b"\xff<html>")
    assert text.headers["content-type"] == "text/plain; charset=utf-8"
    assert data.headers["content-type"] == "application/octet-stream"
    assert text.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize(
    ("content", "served_as"),
    [
        *((picture(kind=kind), f"image/{kind}") for kind in ("png", "jpeg", "gif", "webp", "bmp")),
        (b'<svg xmlns="http://www.w3.org/2000/svg">\0', "application/octet-stream"),
        (b"", "application/octet-stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stored_bin_file_is_shown_only_if_it_is_a_harmless_image(tmp_path, content, served_as):
    store, stored = Store(SpillPolicy(url=tmp_path)), f"v1/0/a.result.{'0' * 24}.bin"
    store.write_chunks(stored, [content])
    opened = TestClient(viewer(lambda: [store])).get(f"/{stored}")
    assert (opened.headers["content-type"], opened.content) == (served_as, content)


def test_only_spills_are_served_and_nothing_is_listed_or_changed(address, spills, api):
    url = httpx.URL(address)
    signed_in = {"Authorization": api.get("/health").request.headers["Authorization"]}

    def status(method, path):  # httpx would resolve the dots before sending them
        connection = http.client.HTTPConnection(url.host, url.port, timeout=60)
        connection.request(method, f"{url.path.rstrip('/')}/{path}", headers=signed_in)
        with connection.getresponse() as answer:
            connection.close()
            return answer.status

    folder = name(spills[0]).rpartition("/")[0]
    others = ["", "v1", folder, "runs/0.jsonl", "v1/../runs/0.jsonl", "v1/%2e%2e/runs/0.jsonl"]
    pruned = name(spills[0]).replace("/0.", "/9.")
    assert {status("GET", path) for path in [*others, pruned]} == {404}
    assert {status(method, name(spills[0])) for method in ("PUT", "POST", "DELETE")} == {405}


def test_cat_pipes_the_exact_bytes_given_a_locator_or_a_link(spills, store):
    def cat(locator, **env):
        command = [*TOOLSCHED, "spill", "cat", locator]
        return subprocess.check_output(command, env=os.environ | env)

    assert cat(spills[0].locator, LC_ALL="C") == TEXT.encode()
    assert cat(spills[1].url, TOOLSCHED_SPILL__URL=str(store)) == b"\xff<html>"


def test_cat_spells_out_escapes_in_a_terminal(store):
    scheduler = Scheduler(
        [tool(lambda: TEXT[:50].encode(), name="t")], spill=SpillPolicy(url=store)
    )
    (result,) = scheduler.execute(calls("t"))
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb") as output:
        subprocess.run(
            [*TOOLSCHED, "spill", "cat", result.spill.locator], stdout=output, check=True
        )
        assert rb"</script>\x1b]0;title\x07\x1b[2J" in shown.read(1000)


def test_cat_names_what_is_wrong_with_a_locator(spills, store):
    wrong = {
        f"file://{store}/runs/0.jsonl": "is not the locator of a spill",
        spills[0].locator.replace("/0.", "/9."): "may have been pruned",
    }
    for locator, cause in wrong.items():
        done = toolsched("spill", "cat", locator)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
