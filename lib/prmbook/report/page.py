"""Display text, tables and figures in notebooks, and save them under a command. Text from data is escaped."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import HTML, display
from matplotlib import font_manager

from prmbook.report.exports import format_table, highlight_code, to_csv, to_latex
from prmbook.utils import file_io, output_registry

# Matplotlib's default font has no Chinese, Japanese or Korean glyphs.
FALLBACK_FONTS = ("Noto Sans CJK", "WenQuanYi", "PingFang", "Hiragino Sans", "Microsoft YaHei", "Arial Unicode")
NO_MATHJAX = "tex2jax_ignore mathjax_ignore"  # stops Jupyter from rendering text between dollar signs as maths
MAX_LABEL_CHARACTERS = 110
_INTERVAL = re.compile(r"\([-+\d.]+ to [-+\d.]+\)[*†]?|&lt; 0\.001")


def display_text(*sentences: str) -> None:
    if text := " ".join(filter(None, sentences)):
        display(HTML(f'<p class="said {NO_MATHJAX}">{escape(text)}</p>'))


def display_list(sentences: Iterable[str]) -> None:
    if items := "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences):
        display(HTML(f'<ul class="findings {NO_MATHJAX}">{items}</ul>'))


def display_source(code: Any) -> None:
    """Display the source of `code`: a function, or a module without its docstring and imports."""
    source = inspect.getsource(code)
    if inspect.ismodule(code):
        imports = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        source = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
    display(HTML(f'<div class="{NO_MATHJAX}">{highlight_code(source)}</div>'))


def skip_section(reason: str) -> None:
    """Display why a section is empty. A report omits the section, and lists `reason` under its limits."""
    display(HTML(f'<p class="said {NO_MATHJAX}">Not shown: {escape(reason)}</p>'), metadata={"skipped": reason})


def display_table(table: pd.DataFrame) -> None:
    html = format_table(table).rename_axis(columns=None).to_html(index=False, escape=True, border=0)
    html = _INTERVAL.sub(r'<span style="white-space:nowrap">\g<0></span>', html)
    display(HTML(f'<div class="table {NO_MATHJAX}">{html}</div>'))


@cache
def _list_fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *sorted(name for name in installed if name.startswith(FALLBACK_FONTS))[:3]]


def _has_glyphs(text: str) -> bool:
    fonts = [font_manager.get_font(font_manager.findfont(name)) for name in _list_fonts()]
    return all(any(font.get_char_index(ord(character)) for font in fonts) for character in set(text) - {"\n"})


class Page:
    def __init__(self, output_directory: Path | None, caveat: str = "") -> None:
        """If `output_directory` is None, tables and figures are displayed but not saved."""
        self.output_directory, self.caveat = output_directory, caveat
        self.limitations: list[str] = []  # sentences that qualify every table; each LaTeX file has them as comments
        self._placeholders: dict[str, str] = {}
        # Dollar signs in a subset's name are not maths.
        style = {"text.parse_math": False, "font.family": _list_fonts(), "figure.dpi": 130, "axes.titlesize": 11}
        sns.set_theme(style="whitegrid", palette="colorblind", rc=style | {"axes.labelsize": 11})

    def format_label(self, text: object, width: int = 30) -> str:
        """Return `text` wrapped to `width`, or a numbered placeholder if it is too long or no font has its glyphs."""
        text = " ".join(str(text).split())
        if len(text) > MAX_LABEL_CHARACTERS or not _has_glyphs(text):
            return self._placeholders.setdefault(text, f"[{len(self._placeholders) + 1}]")
        return textwrap.fill(text, width)

    def _write_text(self, name: str, content: str) -> None:
        if self.output_directory:
            with file_io.open_atomic(output_registry.register_output(self.output_directory, name)) as file:
                file.write(content.encode())

    def save_table(self, table: pd.DataFrame, name: str, latex: bool = True, comment: str = "") -> None:
        """Write `table` to `tables/<name>.csv` and, if `latex` is set, to `tables/<name>.tex`."""
        if self.output_directory:
            self._write_text(f"tables/{name}.csv", to_csv(table))
        if self.output_directory and latex:
            comments = "\n".join(filter(None, [self.caveat, *self.limitations, comment]))
            self._write_text(f"tables/{name}.tex", to_latex(table, comments))

    def show_table(self, table: pd.DataFrame, name: str) -> None:
        self.save_table(table, name)
        display_table(table)

    def show_figure(self, name: str) -> None:
        """Display the current figure, and save it as `figures/<name>.pdf`."""
        figure = plt.gcf()
        if self.caveat:
            figure.text(0.5, 0, self.caveat, ha="center", va="top", fontsize=8, color="dimgrey")
        if self.output_directory:
            with file_io.open_atomic(
                output_registry.register_output(self.output_directory, f"figures/{name}.pdf")
            ) as file:
                figure.savefig(file, format="pdf", bbox_inches="tight")
        display(figure, metadata={"alt": name.replace("_", " "), "inches": figure.get_figwidth()})
        plt.close(figure)
        display_text("; ".join(f"{placeholder} is {text}" for text, placeholder in self._placeholders.items()))
        self._placeholders = {}
