"""The docs' code runs, their links lead somewhere, and the references leave nothing out."""

import re

import pytest

import toolsched
from tests.support.programs import ROOT
from tests.support.release import CODE, run_page
from toolsched.cli import app
from toolsched.settings import Settings

PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def prose(page):
    return re.sub(r"^```.*?^```$", "", PAGES[page], flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if CODE.search(text)])
def test_the_code_of_a_page_runs_as_one_script(page, tmp_path):
    run_page(ROOT, page, tmp_path)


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
        ("README.md", [page for page in PAGES if page != "README.md"]),
    ],
)
def test_a_reference_leaves_nothing_out(page, names):
    assert [name for name in names if name not in PAGES[page]] == []
