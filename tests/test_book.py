"""The book's sources, without Quarto: links, the map, saved figures and the guide's examples."""

import ast
import re
import sys
from pathlib import Path
from runpy import run_path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import pytest
import yaml
from fastcore.nbio import read_nb

ROOT = Path(__file__).parent.parent
book = SimpleNamespace(**run_path(str(ROOT / "book/build.py")))


@pytest.fixture(scope="module")
def pages():
    return {page.path: page for page in book.all_pages()}


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.text, re.M)
    named = {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
    return named | set(re.findall(r"\{#(.+?)\}", page.text))


def test_every_link_leads_somewhere(pages):
    dead = []
    for page in pages.values():
        for link, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.text):
            path = page.resolve(link) if link else page.path
            if path.suffix in (".md", ".ipynb"):
                found = path in pages and (not anchor or anchor in anchors(pages[path]))
            else:
                found = (ROOT / path).is_file()
            if not found:
                dead.append(f"{page.path}: {link}#{anchor}")
    assert not dead, "\n".join(dead)


def test_the_map_lists_every_experiment(pages):
    experiments = {path for path in pages if path.match("nbs/experiments/*/*")}
    assert experiments and not experiments - set(pages[Path("book/map.md")].links())


@pytest.mark.parametrize(
    ("paper", "kind", "expected"),
    [
        ("PSScreen V2", "Eq.", range(1, 25)),
        ("PSScreen V2", "Table", range(1, 15)),
        ("PSScreen V2", "Figure", range(1, 8)),
        ("CLEAR-Mamba", "Eq.", range(4, 22)),
        ("CLEAR-Mamba", "Table", range(1, 6)),
        ("CLEAR-Mamba", "Figure", [1, 4, 5, 6, 7]),
    ],
)
def test_the_map_has_each_number_once(pages, paper, kind, expected):
    parts = pages[Path("book/map.md")].text.split("\n## ")
    text, numbers = "\n".join(part for part in parts if part.startswith(paper)), []
    for cell in re.findall(rf"^\| {kind} ([\d–, ]+) \|", text, re.M):
        for span in cell.split(", "):
            numbers += range(int(span.split("–")[0]), int(span.split("–")[-1]) + 1)
    assert sorted(numbers) == list(expected)


def test_the_code_that_the_map_names_is_in_that_notebook(pages):
    index = pages[Path("book/map.md")]
    rows = re.findall(r"^\| Eq\..*\]\((.+?)\) \| (`.+`) \|$", index.text, re.M)
    assert len(rows) == index.text.count("\n| Eq.")
    for link, names in rows:
        code = "\n".join(cell.source for cell in pages[index.resolve(link)].notebook.cells)
        assert set(re.findall(r"\w+", names)) <= set(re.findall(r"(?:def|class) (\w+)", code))


def test_every_page_is_in_a_sidebar(pages):
    listed = re.findall(r"href: (\S+)", yaml.safe_dump(book.sidebars(list(pages.values()))))
    assert set(map(Path, listed)) == set(map(book.staged, pages))


def test_component_notebooks_keep_their_figures(pages):
    draws = re.compile(r"^[^\s#].*\bplt\.\w+\(|^(plt\.\w+|gallery)\(", re.M)
    blank = [
        f"{path}, cell {cell.idx_}"
        for path, page in pages.items()
        if page.notebook and "experiments" not in path.parts
        for cell in page.notebook.cells
        if cell.cell_type == "code" and draws.search(cell.source) and not cell.outputs
    ]
    assert not blank, f"Run nbdev-test --save on: {blank}"


def test_a_staged_notebook_keeps_its_exported_code_and_its_figures(pages, tmp_path):
    page = pages[Path("nbs/models/hac.ipynb")]
    book.stage_page(page, list(pages.values()), tmp_path)
    cells = read_nb(tmp_path / page.path).cells
    assert yaml.safe_load(cells[0].source.strip("-\n"))["title"] == page.title
    assert sum("class HyperAdapter" in cell.source for cell in cells) == 1
    assert not any(re.search(r"#\| (export|default_exp)", cell.source) for cell in cells)
    assert any("image/png" in o.get("data", {}) for cell in cells for o in cell.get("outputs", []))


def test_a_staged_table_is_no_html_output_which_would_load_outside_scripts(pages, tmp_path):
    page = pages[Path("nbs/data/tasks.ipynb")]
    book.stage_page(page, list(pages.values()), tmp_path)
    text = (tmp_path / page.path).read_text(encoding="utf-8")
    assert "<table" in text and "text/html" not in text


def test_the_api_shows_public_names_with_their_examples():
    code = '''
def _hidden(): ...
class Box(Base):
    """A box."""
    side: int = 2
    def area(self, *, scale: float = 1) -> float:
        """Its area.

        >>> Box().area()
        4
        """
'''
    text = "\n\n".join(book.describe(ast.parse(code).body))
    assert "_hidden" not in text and "class Box(Base)\n    side: int = 2" in text
    assert "def area(self, *, scale: float=1) -> float" in text
    assert "```python\n>>> Box().area()\n4\n```" in text


def test_without_quarto_the_build_says_how_to_get_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="conda-forge quarto"):
        book.main()


def test_the_examples_of_the_guide_run(pages, tmp_path):
    from retina_lib.data.catalog import CATALOG
    from retina_lib.data.downloads import find_dataset
    from retina_lib.methods.registry import METHODS
    from retina_lib.models.backbones import Backbone

    guide = ModuleType("retina_lib.methods.smooth")
    (tmp_path / "photos").mkdir()
    for i in range(300):
        (tmp_path / f"photos/{i}.jpg").touch()
    rows = "".join(f"{i}.jpg,{i % 5}\n" for i in range(300))
    (tmp_path / "grades.csv").write_text(f"File,Level\n{rows}")

    sys.modules[guide.__name__] = guide
    with patch.dict(METHODS, smooth="smooth.Smooth"), patch.dict(CATALOG):
        for code in re.findall(r"```python\n(.*?)```", pages[Path("docs/extending.md")].text, re.S):
            exec(code, vars(guide))
        assert set(find_dataset("example", tmp_path)["split"]) == {"train", "val", "test"}
    assert isinstance(guide.method, guide.Smooth) and guide.progress.curves[-1]["step"] == 4
    assert Backbone("plain_net", False, 32).channels == [16, 32, 64, 128]
