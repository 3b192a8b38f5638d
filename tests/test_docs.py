"""The docs' code runs, their links lead somewhere, and the references leave nothing out."""

import re

import pytest

import toolsched
from tests.support.programs import ROOT
from tests.support.providers import Anthropic, StandIn
from tests.support.release import CODE, run_page
from toolsched.cli import app
from toolsched.settings import Settings

PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
GUIDES = [page for page in PAGES if page != "README.md"]


def prose(page):
    return re.sub(r"^```.*?^```$", "", PAGES[page], flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in GUIDES if CODE.search(PAGES[page])])
def test_the_code_of_a_page_runs_as_one_script(page, tmp_path, request):
    is_told_to_export = page == "docs/flows.md"
    env = {"PREFECT_API_URL": request.getfixturevalue("api").api_url} if is_told_to_export else {}
    run_page(ROOT, page, tmp_path, env)


def test_the_readmes_agent_loop_runs(tmp_path):
    with StandIn() as server:
        model, todo = Anthropic(server.url), {"path": "todo"}
        asked = model.response(("a", "append", todo | {"line": "nap"}), ("b", "read_file", todo))
        server.script += [asked, asked | {"content": [{"type": "text", "text": "Done."}]}]
        env = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "test"}
        assert run_page(ROOT, "README.md", tmp_path, env) == "Done.\n"
    assert model.answers(server.requests[1]["messages"][2:])[1] == ("b", "nap\n")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = ((ROOT / page).parent / target).resolve() if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(str(path.relative_to(ROOT))), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/api.md", [f"`{name}" for name in toolsched.__all__]),
        ("docs/settings.md", [f"`{name}`" for name in Settings.model_fields]),
        ("docs/cli.md", [f"`toolsched {name}" for name in app if not name.startswith("-")]),
        ("README.md", GUIDES),
    ],
)
def test_a_reference_leaves_nothing_out(page, names):
    assert [name for name in names if name not in PAGES[page]] == []
