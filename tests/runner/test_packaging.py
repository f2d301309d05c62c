"""The notebooks' structure, `prmbook speed`, and the wheel."""

import os
import re
import subprocess
import sys
import zipfile

import jupytext
import papermill
import pytest

import tiny
from prmbook import paths
from prmbook.cli import main
from prmbook.config.constants import BUILT_IN_MODELS

pytestmark = pytest.mark.usefixtures("warm_kernels")

NOTEBOOK_PATHS = sorted(paths.NOTEBOOKS.glob("*.py"))


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_has_question_parameters_and_reading_section(path):
    cells = jupytext.read(path).cells
    assert re.search(r"\*\*[^*]+\?\*\*", cells[0].source)
    assert cells[1].metadata.tags == ["parameters"]
    assert any(cell.source.startswith("## Reading") for cell in cells)


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_round_trips_through_jupytext(path):
    assert jupytext.writes(jupytext.read(path), "py:percent") == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_papermill_detects_every_parameter(path, tmp_path):
    notebook = jupytext.read(path)
    jupytext.write(notebook, tmp_path / "notebook.ipynb")
    names = re.findall(r"^(\w+) =", notebook.cells[1].source, re.MULTILINE)
    assert list(papermill.inspect_notebook(str(tmp_path / "notebook.ipynb"))) == names


def test_speed_command_prints_measurements_and_rejects_unknown_parameter(tmp_path, tiny_model, capsys):
    rows = [{"problem": problem, "answer": "1", "completions": ["a\n\nb", "a\n\nc"]} for problem in "pq"]
    overrides = [f"model={tiny_model}", f"policy={tiny_model}", "precision=fp32", "per_subset=1", "rounds=2"]
    overrides += ["problems_a_round=1", "max_new_tokens=4", f"candidates={tiny.write_rows(tmp_path / 'c.jsonl', rows)}"]
    overrides += ["parts=[scoring, references, loops, candidates, sampling, training]"]
    assert main(["speed", *(f"--set={override}" for override in overrides), "--out", str(tmp_path)]) == 0
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("references, against two passes", "sampling, tokens", "vLLM was not timed"))
    assert "training, against peft" in stdout
    assert "candidates, steps a second" in stdout
    assert main(["speed", "--set=layer=2", "--out", str(tmp_path)]) == 1
    assert "Did you mean 'layers'?" in capsys.readouterr().err


def test_wheel_contains_notebooks_and_adapters_and_init_copies_them(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, paths.ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    adapters = tmp_path / "site/prmbook/assets/adapters"
    assert {path.parent.name for path in adapters.glob("*/adapter_model.safetensors")} == set(BUILT_IN_MODELS)
    assert sum(path.stat().st_size for path in adapters.glob("*/*")) < 35e6
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "check": True}
    subprocess.run([sys.executable, "-m", "prmbook", "init", "mine"], **options)
    assert [path.name for path in sorted(tmp_path.glob("mine/notebooks/*"))] == [path.name for path in NOTEBOOK_PATHS]
    assert (tmp_path / "mine/params/demo.yaml").exists()
    assert main(["init", str(tmp_path / "mine")]) == 1
