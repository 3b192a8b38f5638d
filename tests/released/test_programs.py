"""Programs that were written against a release keep working."""

import pytest

from tests.support.release import CODE, run_page

TOPICS = {
    "0.1.0": "code-mode frameworks mcp prefect providers resume run-log scheduling spill tools",
    "0.2.0": "approvals frameworks scheduling services testing tools",
}
PAGES = [
    (version, page)
    for version, topics in TOPICS.items()
    for page in ["README.md", *(f"docs/{topic}.md" for topic in topics.split())]
]


@pytest.mark.parametrize(("version", "page"), PAGES)
def test_the_code_of_a_released_page_runs(releases, version, page, tmp_path):
    run_page(releases[version], page, tmp_path)


def test_each_released_program_is_run_once(releases):
    def code(path):
        return tuple(CODE.findall(path.read_text("utf-8")))

    released = {code(path) for root in releases.values() for path in root.glob("**/*.md")} - {()}
    assert sorted(code(releases[version] / page) for version, page in PAGES) == sorted(released)
