"""Locate the notebooks, the bundled studies and the outputs."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent


def _contains_notebooks(directory: Path) -> bool:
    return (directory / "notebooks" / "04_run_arm.py").is_file()


def _get_project_directory() -> Path:
    """Return the working directory, or its parent if it is the book's `notebooks/` directory."""
    working_directory = Path.cwd()
    is_in_notebooks = working_directory.name == "notebooks" and _contains_notebooks(working_directory.parent)
    return working_directory.parent if is_in_notebooks else working_directory


# The first that has the notebooks: a copy made by `prmbook init`, the installed wheel, or the checkout.
ROOT = next(filter(_contains_notebooks, (_get_project_directory(), _PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parents[1])))
NOTEBOOKS, PARAMS = ROOT / "notebooks", ROOT / "params"


def get_outputs_directory() -> Path:
    return _get_project_directory() / "outputs"


def resolve_path(path: str | Path) -> Path:
    """Resolve `path` against the project directory, as a command does, even from a kernel in `notebooks/`."""
    local_path = Path(path).expanduser()
    project_path = _get_project_directory() / local_path
    is_explicit = str(path).startswith(("./", ".\\"))
    is_local = local_path.parts[:1] == ("..",) or (local_path.exists() and (is_explicit or not project_path.exists()))
    return (local_path if is_local else project_path).resolve()
