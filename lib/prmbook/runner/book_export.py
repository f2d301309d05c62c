"""`prmbook book`: execute every notebook, and export them as linked offline pages."""

import re
import sys
from html import unescape
from pathlib import Path

from nbformat import NotebookNode

from prmbook import paths
from prmbook.records import Row
from prmbook.report import renderer
from prmbook.runner.executor import execute_notebook
from prmbook.runner.kernels import share_imports
from prmbook.utils import output_registry

BOOK_PARTS = {
    "Finding the first error": ("01", "02", "03", "04", "05", "06", "07", "08"),
    "Choosing among solutions": ("09", "10"),
    "Searching step by step": ("11", "12", "13"),
    "Training": ("14", "15", "17", "18"),
    "Speed": ("16",),
}
# Without --full, the notebooks that annotate, search, train or benchmark run with these parameters.
BRIEF_PARAMETERS: dict[str, Row] = {
    "11_values": {"n_problems": 8},
    "12_run_search": {"overrides": ["data.per_subset=4"]},
    "13_search": {"overrides": ["data.per_subset=4"]},
    "16_speed": {"per_subset": 1, "rounds": 1, "problems_a_round": 1, "parts": ["scoring", "loops", "sampling"]},
    "18_self_training": {"n_problems": 4, "rounds": 1, "overrides": ["data.per_subset=2"]},
}
RUN_PRODUCERS = {"13_search": "12_run_search"}  # the notebook whose run directory another one reads


def _build_contents_entry(name: str, notebook: NotebookNode) -> Row:
    """Return the notebook's opening question, and the first two sentences that its Reading section displays."""
    cells, sentences = notebook.cells, []
    question = re.search(r"\*\*([^*]+\?)\*\*", cells[0].source)
    start = next((index for index, cell in enumerate(cells) if cell.source.startswith("## Reading")), len(cells))
    for cell in cells[start:]:
        for output in cell.get("outputs", ()):
            html = output.get("data", {}).get("text/html", "")
            sentences += re.findall(r'(?:<p class="said[^>]*>|<li>)([^<]*)', html)
    return {"name": name, "question": question[1] if question else "", "finding": unescape(" ".join(sentences[:2]))}


def write_pages(output_directory: Path, notebooks: dict[str, NotebookNode], brief_parameters: dict[str, Row]) -> Path:
    """Write a page for each executed notebook, the glossary and the front page. Return the front page's path."""
    parts: dict[str, list[Row]] = {part: [] for part in BOOK_PARTS}
    for name, notebook in notebooks.items():
        part = next((part for part, prefixes in BOOK_PARTS.items() if name.startswith(prefixes)), "Your own")
        parts.setdefault(part, []).append(_build_contents_entry(name, notebook))
    titles: dict[str, str] = {}
    for entries in parts.values():
        titles |= {entry["name"]: renderer.get_title(notebooks[entry["name"]]) for entry in entries}

    def write_page(page_name: str, page_notebooks: list[NotebookNode], **context: object) -> Path:
        defaults = {"pages": titles, "name": "", "sizes": None, "parts": {}}
        path = output_registry.register_output(output_directory, f"{page_name}.html")
        return renderer.render_page(path, "chapter.html", page_notebooks, **defaults | context)

    for name, notebook in notebooks.items():
        write_page(name, [notebook], title=titles[name], name=name, sizes=brief_parameters.get(name))
    write_page("glossary", [], title="Glossary", prose=(renderer.TEMPLATE_DIRECTORY / "glossary.md").read_text("utf-8"))
    introduction = (renderer.TEMPLATE_DIRECTORY / "front.md").read_text("utf-8")
    return write_page("index", [], title="prmbook", prose=introduction, parts=parts)


def export_book(output_directory: Path, is_full_size: bool) -> Path:
    """Export the book, and return its front page's path. The studies that it needs are run or resumed in `outputs/`."""
    notebooks, brief_parameters = {}, {} if is_full_size else BRIEF_PARAMETERS
    with share_imports(for_models=True):
        for path in sorted(paths.NOTEBOOKS.glob("[0-9]*.py")):
            print(name := path.stem, file=sys.stderr)
            # A brief run has a separate directory, so that it never overwrites a full-size run.
            brief_directory = output_directory / "brief" / RUN_PRODUCERS.get(name, name)
            parameters = brief_parameters[name] | {"out": str(brief_directory)} if name in brief_parameters else {}
            output_path = output_registry.register_output(output_directory, f"notebooks/{name}.ipynb")
            notebooks[name] = execute_notebook(name, output_path, **parameters)
    return write_pages(output_directory, notebooks, brief_parameters)
