"""Execute a notebook through papermill."""

import logging
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import jupytext
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from prmbook import errors, paths
from prmbook.errors import PrmbookError
from prmbook.runner.kernels import NotebookKernel
from prmbook.utils import output_registry


def execute_notebook(name: str, output_path: Path, /, **parameters: Any) -> NotebookNode:
    """Execute `notebooks/<name>.py`, and save the result to `output_path`. Progress goes to stderr."""
    notebook = jupytext.read(paths.NOTEBOOKS / f"{name}.py")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    for logger_name in ("papermill", "traitlets"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)  # they log the errors that are raised below
    with tempfile.TemporaryDirectory() as socket_directory, closing(NotebookKernel(Path(socket_directory))) as kernel:
        try:
            return papermill.execute_notebook(
                notebook,
                str(output_path).replace("{", "{{").replace("}", "}}"),  # papermill treats it as a format string
                parameters,
                progress_bar=False,
                stderr_file=sys.stderr,
                request_save_on_cell_execute=False,
                km=kernel,
            )
        except papermill.PapermillExecutionError as error:
            message = error.evalue.strip().partition("\n")[0]
            is_user_error = issubclass(getattr(errors, error.ename, object), PrmbookError)
            raise PrmbookError(message if is_user_error else f"{error.ename}: {message} (see {output_path})") from None
        except DeadKernelError:
            raise PrmbookError(
                f"The kernel of {output_path.name} died, perhaps out of memory. Run the same command to resume."
            ) from None


def run_notebook(name: str, output_directory: Path, suffix: str = "", /, **parameters: Any) -> NotebookNode:
    """Execute a notebook for a command, and save it as `notebooks/<name><suffix>.ipynb` in `output_directory`."""
    print(f"{name}{suffix}", file=sys.stderr)
    output_path = output_registry.register_output(output_directory, f"notebooks/{name}{suffix}.ipynb")
    return execute_notebook(name, output_path, out=str(output_directory), exploring=False, **parameters)
