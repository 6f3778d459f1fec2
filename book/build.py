"""Build the book in _docs from the notebooks' saved outputs. No notebook is run.

The pages are copied to _proc, in the checkout's own layout, so that a link that works on a git
host works in the book too. nbdev prepares the notebooks there, and Quarto renders everything.
"""

import ast
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from fastcore.nbio import mk_cell, read_nb, write_nb
from nbdev.process import NBProcessor
from nbdev.processors import strip_ansi
from nbdev.quarto_render import render_quarto

ROOT = Path(__file__).resolve().parent.parent
PAGES = [
    "README.md",
    "CHANGELOG.md",
    "book/*.md",
    "docs/*.md",
    "nbs/**/*.ipynb",
    "results/README.md",
    *(f"results/{profile}/*/*.md" for profile in ("small", "open", "paper")),
    "retina_lib/assets/published/README.md",
]
FOLDERS = {  # the headings of the sidebars, in order; any other folder follows under its name
    "data": "Images and labels",
    "scan": "The selective scan",
    "models": "Networks",
    "perturb": "Perturbations",
    "losses": "Losses",
    "methods": "Methods",
    "metrics": "Metrics",
    "trust": "Trust",
    "training": "Training",
    "evaluation": "Tables and figures",
    "explain": "Explanations",
    "intake": "PDF reports",
    "workflows": "Commands",
    "explanations": "Parts of `retina explain`",
    "bench": "Timings",
    "nbs": "Foundations",
    "psscreen": "PSScreen V2",
    "clear": "CLEAR-Mamba",
    "beyond": "Beyond the papers",
}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")  # the file that a relative link names
DECISIONS = "Where we had to decide"


class Page:
    """A notebook or a Markdown file that begins with its title, by its path in the checkout."""

    def __init__(self, path: str | Path, text: str | None = None) -> None:
        self.path = Path(path)
        self.notebook: Any = read_nb(ROOT / path) if self.path.suffix == ".ipynb" else None
        cells = self.notebook.cells if self.notebook else []
        prose = [cell.source for cell in cells if cell.cell_type == "markdown"] or [
            text or (ROOT / path).read_text(encoding="utf-8")
        ]
        self.text = "\n\n".join(prose)
        heading = re.match(r"(?:<!--.*-->\s*)?# (.+)\n*(?:> (.+))?", prose[0])
        if not heading:
            sys.exit(f"{path} must begin with '# Title'.")
        self.title, self.summary = heading[1], re.sub(r"\[(.+?)\]\(.+?\)", r"\1", heading[2] or "")
        self.opening = prose[0][heading.end() :]
        exports = (re.match(r"#\| default_exp (\S+)", cell.source) for cell in cells)
        self.module = next((found[1] for found in exports if found), None)

    def resolve(self, link: str) -> Path:
        """The path in the checkout of a link on this page. A folder stands for its README."""
        path = Path(os.path.normpath(self.path.parent / link))
        return path / "README.md" if (ROOT / path).is_dir() else path

    def links(self) -> list[Path]:
        """The files that this page links to, in order."""
        return [self.resolve(link) for link in LINK.findall(self.text)]


def written_pages() -> list[Page]:
    """The checkout's pages."""
    paths = [path.relative_to(ROOT) for pattern in PAGES for path in sorted(ROOT.glob(pattern))]
    return [Page(path) for path in paths if ".ipynb_checkpoints" not in path.parts]


def by_folder(pages: Iterable[Page]) -> dict[str, list[Page]]:
    """Pages under the names of their folders, in the order of `FOLDERS`."""
    folders: dict[str, list[Page]] = {name: [] for name in FOLDERS}
    for page in pages:
        folders.setdefault(page.path.parent.name, []).append(page)
    return {name: inside for name, inside in folders.items() if inside}


def _heading(folder: str) -> str:
    return FOLDERS.get(folder, folder.capitalize())


def _public(body: list[ast.stmt]) -> list[ast.FunctionDef | ast.ClassDef]:
    defined = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return [node for node in defined if node.name == "__init__" or not node.name.startswith("_")]


def _signature(node: ast.FunctionDef | ast.ClassDef) -> str:
    if isinstance(node, ast.FunctionDef):
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        marks = "".join(f"@{ast.unparse(mark)}\n" for mark in node.decorator_list)
        return f"{marks}def {node.name}({ast.unparse(node.args)}){returns}"
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    fields = [ast.unparse(field) for field in node.body if isinstance(field, ast.AnnAssign)]
    return "\n    ".join([f"class {node.name}{bases}", *fields])


def describe(body: list[ast.stmt], level: str = "###") -> Iterator[str]:
    """Paragraphs of Markdown on the public functions and classes of parsed code."""
    for node in _public(body):
        prose, prompt, example = (ast.get_docstring(node) or "").partition(">>>")
        yield f"{level} `{node.name}`\n\n```python\n{_signature(node)}\n```\n\n{prose}"
        if prompt:
            yield f"```python\n{prompt}{example}\n```"
        if isinstance(node, ast.ClassDef):
            yield from describe(node.body, "#####")


def _module_name(page: Page) -> str:
    return f"retina_lib.{page.module}".removesuffix(".__init__")


def api_pages(modules: list[Page]) -> Iterator[Page]:
    """An index, and a page for each folder. The exported code is parsed and never imported."""
    index = ["# API", "Every public function and class. Each module is one notebook's export."]
    for folder, pages in by_folder(modules).items():
        parts, names = [f"# {_heading(folder)}"], []
        for page in pages:
            name = _module_name(page)
            short = name.rpartition(".")[2]
            code = [c.source for c in page.notebook.cells if c.source.startswith("#| export")]
            parts += [
                f"## {short} {{#{name}}}",
                f"`{name}`: {page.summary} See [{page.title}](../{page.path.as_posix()}).",
                *describe(ast.parse("\n".join(code)).body),
            ]
            names.append(f"[`{short}`]({folder}.md#{name})")
        index += [f"## [{_heading(folder)}]({folder}.md)", ", ".join(names)]
        yield Page(f"api/{folder}.md", "\n\n".join(parts))
    yield Page("api/index.md", "\n\n".join(index))


def library_page(modules: list[Page]) -> Page:
    """Every component notebook with its summary, and a link to its decisions if it has any."""
    parts = ["# The library", "Each notebook explains, defines and checks one module."]
    for folder, pages in by_folder(modules).items():
        rows = ["| Notebook | About | |", "|---|---|---|"]
        for page in pages:
            link = f"../{page.path.as_posix()}"
            decisions = f"[decisions]({link}#where-we-had-to-decide)" * (DECISIONS in page.text)
            rows.append(f"| [{page.title}]({link}) | {page.summary} | {decisions} |")
        parts += [f"## {_heading(folder)}", "\n".join(rows)]
    return Page("book/library.md", "\n\n".join(parts))


def staged(path: Path) -> Path:
    """Where a page lies in _proc. Quarto passes over READMEs, so each is its folder's index."""
    return path.with_name("index.md") if path.name == "README.md" else path


def _relink(page: Page, text: str) -> str:
    def relative(link: re.Match) -> str:
        return Path(os.path.relpath(staged(page.resolve(link[0])), page.path.parent)).as_posix()

    return LINK.sub(relative, text)


def _signpost(page: Page, pages: list[Page]) -> str:
    """Links from a notebook to its API, or from an experiment to its results."""
    up = "../" * len(page.path.parent.parts)
    if page.module:
        name = _module_name(page)
        link = f"[`{name}`]({up}api/{page.path.parent.name}.md#{name})"
        return f"*The cells with a blue edge are the module {link}.*"
    pattern = f"results/*/{page.path.parent.name}/{page.path.stem}.md"
    results = [
        f"[{p.path.parts[1]}]({up}{p.path.as_posix()})" for p in pages if p.path.match(pattern)
    ]
    return f"**Results:** {', '.join(results)}." if results else ""


def _style(cell: Any) -> None:
    """Fold a cell of imports away, and mark one that is exported."""
    if cell.cell_type != "code":
        return
    if "default_exp" in cell.directives_:
        cell.source = None
    elif all(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(cell.source).body):
        summary = "The module's imports" if "export" in cell.directives_ else "Imports"
        cell.source = f"#| code-fold: true\n#| code-summary: {summary}\n{cell.source}"
    elif "export" in cell.directives_:
        cell.source = f"#| classes: exported\n{cell.source}"


def _plain_html(cell: Any) -> None:
    """Pass tables off as Markdown. For an HTML output, Quarto loads scripts from another host."""
    for data in (output.get("data", {}) for output in cell.get("outputs", [])):
        if "text/html" in data:
            data["text/markdown"] = f"```{{=html}}\n{''.join(data.pop('text/html'))}\n```"


def stage_page(page: Page, pages: list[Page], folder: Path) -> None:
    """Write a page for Quarto below `folder`, with the other files that it links to."""
    front = {"title": page.title} | ({"subtitle": page.summary} if page.summary else {})
    if page.path.match("results/*/*/*"):
        front |= {"body-classes": "result", "page-layout": "full"}
    elif page.path.match("api/*"):
        front |= {"body-classes": "api"}
    header = f"---\n{yaml.safe_dump(front, allow_unicode=True)}---\n"
    target = folder / staged(page.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    for link in page.links():
        if link.suffix not in (".md", ".ipynb") and (ROOT / link).is_file():
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / link, folder / link)
    if not page.notebook:
        target.write_text(header + _relink(page, page.opening), encoding="utf-8")
        return
    notebook = read_nb(ROOT / page.path)
    notebook.cells[0].source = f"{_signpost(page, pages)}\n\n{page.opening}"
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _relink(page, cell.source)
    NBProcessor(nb=notebook, procs=[strip_ansi, _plain_html, _style]).process()
    notebook.cells.insert(0, mk_cell(header, "raw"))
    write_nb(notebook, target)


def sidebars(pages: list[Page]) -> list[dict]:
    """One sidebar for each entry of the top bar. A page shows the first one that lists it."""
    at = {page.path: page for page in pages}

    def named(*paths: str | Path) -> list[dict]:
        return [{"text": at[Path(p)].title, "href": staged(Path(p)).as_posix()} for p in paths]

    def matching(pattern: str) -> list[Page]:
        return [page for page in pages if page.path.match(pattern) and page.path.stem != "index"]

    def sections(chosen: Iterable[Page], suffix: str = "") -> list[dict]:
        return [
            {"section": _heading(name) + suffix, "contents": named(*(p.path for p in inside))}
            for name, inside in by_folder(chosen).items()
        ]

    reading = [
        {"section": part, "contents": named(*(at[Path("book/index.md")].resolve(s) for s in steps))}
        for part, steps in reading_order(at[Path("book/index.md")]).items()
    ]
    results = [
        section
        for profile in dict.fromkeys(page.path.parts[1] for page in matching("results/*/*/*"))
        for section in sections(matching(f"results/{profile}/*/*"), f", {profile}")
    ]
    bars = {
        "Read": [*named("book/index.md"), *reading, *named("book/glossary.md")],
        "Library": named("book/library.md") + sections(page for page in pages if page.module),
        "Papers": named("book/map.md", "book/differences.md")
        + sections(matching("experiments/*/*")),
        "Results": named("results/README.md", "retina_lib/assets/published/README.md") + results,
        "Manual": named("README.md", *(page.path for page in matching("docs/*")), "CHANGELOG.md"),
        "API": named("api/index.md", *(page.path for page in matching("api/*"))),
    }
    return [
        {
            "title": title,
            "style": "docked",
            "collapse-level": 1 + (title == "Read"),
            "contents": bar,
        }
        for title, bar in bars.items()
    ]


def reading_order(index: Page) -> dict[str, list[str]]:
    """The first link of each numbered line of the index, under its heading."""
    parts = (part.partition("\n") for part in index.text.split("\n## ")[1:])
    steps = {name: re.findall(r"^\d+\. \[.+?\]\((.+?)\)", text, re.M) for name, _, text in parts}
    return {name: links for name, links in steps.items() if links}


def all_pages() -> list[Page]:
    """The written pages, and those that are generated from them."""
    pages = written_pages()
    modules = [page for page in pages if page.module]
    return [*pages, library_page(modules), *api_pages(modules)]


def stage(folder: Path) -> None:
    """Fill `folder` with a Quarto project of the whole book."""
    pages = all_pages()
    for page in pages:
        stage_page(page, pages, folder)
    shutil.copyfile(ROOT / "book/_quarto.yml", folder / "_quarto.yml")
    shutil.copyfile(ROOT / "book/styles.css", folder / "book/styles.css")
    navigation = yaml.safe_dump({"website": {"sidebar": sidebars(pages)}}, allow_unicode=True)
    (folder / "sidebar.yml").write_text(navigation, encoding="utf-8")


def main() -> None:
    """Stage and render the book."""
    if not shutil.which("quarto"):
        sys.exit(
            "The book needs Quarto, which is not on the PATH. Get it from https://quarto.org, or:\n"
            "  conda create -n quarto -c conda-forge quarto\n"
            "  conda run -n quarto bash run.sh book"
        )
    for name in ("_proc", "_docs"):
        shutil.rmtree(ROOT / name, ignore_errors=True)
    stage(ROOT / "_proc")
    print("Rendering the book, which takes about ten minutes of one core ...", flush=True)
    render_quarto(ROOT / "_proc", ROOT / "_proc/_site", n_workers=min(os.cpu_count() or 1, 4))
    (ROOT / "_proc/_site").rename(ROOT / "_docs")
    print(f"Open {ROOT / '_docs/book/index.html'}. To search it, serve _docs.")


if __name__ == "__main__":
    main()
