"""Kernels that are forked from multiprocessing's fork server."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="kernels are forked only on Linux")]

# The script has no `if __name__ == "__main__"` guard, so a kernel that ran it again would fail.
SCRIPT = """
import os
import sys
import time
from pathlib import Path

from prmbook import paths
from prmbook.runner import executor, kernels

paths.NOTEBOOKS = Path(__file__).parent
kernels.ANALYSIS_MODULES[:] = {modules}
try:
    with kernels.share_imports():
{body}
except KeyboardInterrupt:
    sys.exit(130)
"""
HEADER = "# ---\n# jupyter:\n#   kernelspec: {display_name: Python, language: python, name: python3}\n# ---\n\n"
OUTER_NOTEBOOK = """
import json, os, sys
from pathlib import Path
from prmbook import paths
from prmbook.runner import executor, kernels

paths.NOTEBOOKS, kernels.ANALYSIS_MODULES[:] = Path.cwd().parent, []
with kernels.share_imports():
    executor.execute_notebook("inner", Path("inner.ipynb"))
variables = [os.environ.get(name) for name in ("ADDED", "REMOVED")]
Path("state.json").write_text(json.dumps([*variables, "wave" in sys.modules]))
"""


@pytest.fixture
def start_script(tmp_path):
    processes = []

    def start(modules, *lines):
        body = "\n".join(f"        {line}" for line in lines)
        (tmp_path / "script.py").write_text(SCRIPT.format(modules=modules, body=body), encoding="utf-8")
        options = {"cwd": tmp_path, "env": os.environ | {"REMOVED": "1"}, "start_new_session": True, "text": True}
        options["stderr"] = subprocess.STDOUT
        processes.append(subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_until_exists(path, process):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_kernel_has_preloaded_modules_current_directory_and_environment_and_runs_notebooks(start_script, tmp_path):
    (tmp_path / "later").mkdir()
    for name, source in {"outer": OUTER_NOTEBOOK, "inner": "open('inner-ran', 'w').close()"}.items():
        (tmp_path / f"{name}.py").write_text(f"{HEADER}# %%\n{source}\n", encoding="utf-8")
    process = start_script(
        ["wave"],
        "os.chdir('later')",
        "os.environ['ADDED'] = os.environ.pop('REMOVED')",
        "executor.execute_notebook('outer', Path('outer.ipynb'))",
    )
    assert (process.communicate(timeout=180)[0], process.returncode) == ("", 0)
    assert json.loads((tmp_path / "later/state.json").read_bytes()) == ["1", None, True]
    assert (tmp_path / "later/inner-ran").exists()


def test_sigint_during_preload_stops_fork_server_without_traceback(start_script, tmp_path):
    slow_module = "import time\n\nopen('importing', 'w').close()\ntime.sleep(100)\n"
    (tmp_path / "slow_module.py").write_text(slow_module, encoding="utf-8")
    process = start_script(["slow_module"], "time.sleep(100)")
    wait_until_exists(tmp_path / "importing", process)
    children = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)
    assert (process.communicate(timeout=30)[0], process.returncode) == ("", 130)
    assert not psutil.wait_procs(children, timeout=10)[1]
