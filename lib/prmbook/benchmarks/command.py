"""`prmbook speed`: run the speed notebook, and print its measurements."""

import re
from collections.abc import Iterator, Sequence
from html import unescape
from pathlib import Path

import jupytext
import pandas as pd
import yaml

from prmbook import paths
from prmbook.errors import PrmbookError, suggest_alternative
from prmbook.runner.executor import execute_notebook
from prmbook.utils import output_registry

NOTEBOOK = "16_speed"


def measure_speed(output_directory: Path, overrides: Sequence[str]) -> Iterator[str]:
    cells = jupytext.read(paths.NOTEBOOKS / f"{NOTEBOOK}.py").cells
    (defaults,) = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    parameter_names, parameters = re.findall(r"^(\w+) =", defaults, re.MULTILINE), {}
    for override in overrides:
        name, _, value = override.partition("=")
        if name not in parameter_names:
            raise PrmbookError(f"{NOTEBOOK} has no parameter '{name}'. {suggest_alternative(name, parameter_names)}")
        try:
            parameters[name] = yaml.safe_load(value)
        except yaml.YAMLError:
            raise PrmbookError(f"--set {name}: '{value}' is not a YAML value.") from None
    output_path = output_registry.register_output(output_directory, f"notebooks/{NOTEBOOK}.ipynb")
    executed = execute_notebook(NOTEBOOK, output_path, **parameters | {"out": str(output_directory)})
    yield pd.read_csv(output_directory / "tables" / "speed.csv").to_string(index=False, float_format="{:.2f}".format)
    for output in executed.cells[-1].outputs[1:]:  # the sentences after the table
        yield unescape(re.sub("<.*?>", "", output.get("data", {}).get("text/html", "")))
