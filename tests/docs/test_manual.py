import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FOLDERS = r"\.ci|bench|csrc|docs|examples|kernels|legendretron_fast|tests"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(rf"(?<=[` ])(?:{_FOLDERS})/[\w/.-]*[\w/]", page.read_text("utf-8"))
    assert not [path for path in named if not (ROOT / path).exists()]
