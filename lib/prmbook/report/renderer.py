"""Render executed notebooks into one offline HTML file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import distribution
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
lazy from nbformat import NotebookNode

from prmbook.report.exports import highlight_code
from prmbook.utils import file_io

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
PARAMETER_TAGS = {"parameters", "injected-parameters"}

type Cells = list[NotebookNode]


@dataclass
class RenderedNotebook:
    """An executed notebook's cells, sorted by where a page shows them.

    A cell tagged `answer` opens a report. A cell tagged `lesson`, and any section that it heads, is only in the book.
    """

    title: str
    cells: Cells = field(default_factory=list)  # all of them, for the book
    findings: Cells = field(default_factory=list)  # those in the notebook's section of a report
    answers: Cells = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # a heading, and why it has no output

    @property
    def has_findings(self) -> bool:
        return any(cell.get("outputs") for cell in self.findings)


def get_title(notebook: NotebookNode) -> str:
    return _get_heading(notebook.cells[0])


def _get_heading(cell: NotebookNode) -> str:
    return cell.source.partition("\n")[0].lstrip("# ")


def _get_tags(cell: NotebookNode) -> set[str]:
    return set(cell.get("metadata", {}).get("tags", ()))


def _split_sections(cells: Cells) -> list[Cells]:
    sections: list[Cells] = []
    for cell in cells:
        if not sections or (cell.cell_type == "markdown" and cell.source.startswith("## ")):
            sections.append([])
        sections[-1].append(cell)
    return sections


def _find_skip_reason(section: Cells) -> str | None:
    for cell in section:
        for output in cell.get("outputs", ()):
            if reason := output.get("metadata", {}).get("skipped"):
                return reason
    return None


def _sort_cells(notebook: NotebookNode) -> RenderedNotebook:
    rendered = RenderedNotebook(get_title(notebook))
    rendered.cells.append(NotebookNode(cell_type="markdown", source=notebook.cells[0].source.partition("\n")[2]))
    rendered.cells += [cell for cell in notebook.cells[1:] if not _get_tags(cell) & PARAMETER_TAGS]
    for section in _split_sections(rendered.cells):
        answers = [cell for cell in section if "answer" in _get_tags(cell)]
        rendered.answers += answers
        if reason := _find_skip_reason(section):
            rendered.skipped.append((_get_heading(section[0]), reason))
        elif not answers and "lesson" not in _get_tags(section[0]):
            rendered.findings += [cell for cell in section if "lesson" not in _get_tags(cell)]
    return rendered


def render_page(path: Path, template: str, notebooks: Sequence[NotebookNode], **context: object) -> Path:
    """Render `template` with the executed `notebooks` and `context`, write it to `path`, and return that."""
    environment = Environment(loader=FileSystemLoader(TEMPLATE_DIRECTORY), autoescape=True, undefined=StrictUndefined)
    environment.filters["markdown"] = MarkdownIt("js-default").use(dollarmath_plugin).render  # with raw HTML off
    environment.filters["highlighted"] = highlight_code
    katex = Path(str(distribution("sphinxcontrib-katex").locate_file("sphinxcontrib/katex.min.js"))).read_text("utf-8")
    rendered, skipped = [_sort_cells(notebook) for notebook in notebooks], dict[str, list[str]]()
    for notebook in rendered:
        for heading, reason in notebook.skipped:
            skipped.setdefault(reason, []).append(heading)
    page = environment.get_template(template).render(chapters=rendered, skipped=skipped, katex=katex, **context)
    with file_io.open_atomic(path) as file:
        file.write(page.encode())
    return path
