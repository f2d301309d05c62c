"""Set everything up, then run prmbook.

    python run.py         the demo
    python run.py ARGS    `prmbook ARGS`
    python run.py test    lint, types and tests
    python run.py gpu     the GPU tests, then the benchmark on random 7B weights; ARGS go to `prmbook speed`

PRMBOOK_TORCH_INDEX names a package index for torch, such as a CUDA one on Windows.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

GPU_BENCHMARK = ["model=7b-shape", "parts=[scoring, references, loops]", "per_subset=50", "plain_every=16"]


def run_python(*arguments: str, directory: Path | None = ROOT) -> None:
    """Run the environment's Python, and stop with its status if it fails."""
    process = subprocess.Popen([str(PYTHON), *arguments], cwd=directory)
    while process.returncode is None:
        try:
            process.wait()
        except KeyboardInterrupt:
            continue  # the child got the same Ctrl-C, and reports it
    if process.returncode:
        sys.exit(process.returncode)


def install(target: str) -> None:
    """Install `target`, unless it was installed from the same requirements before."""
    index = os.environ.get("PRMBOOK_TORCH_INDEX", "")
    requirements = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = VENV / f"installed-{hashlib.sha256(requirements + f'{ROOT}{index}'.encode()).hexdigest()[:16]}"
    if stamp.exists() and target in stamp.read_text(encoding="utf-8"):
        return
    print(f"Installing into {VENV}. This takes a few minutes, once.", flush=True)
    settings = VENV / "pyvenv.cfg"
    this_python = f"version = {sys.version_info.major}.{sys.version_info.minor}."
    has_other_python = settings.exists() and this_python not in settings.read_text(encoding="utf-8")
    venv.create(VENV, clear=has_other_python, with_pip=True, symlinks=os.name != "nt")
    pip_install = ("-m", "pip", "install", "--quiet", "--no-compile", "--constraint", "constraints.txt")
    if index:
        run_python(*pip_install, "--force-reinstall", "--index-url", index, "torch")
    run_python(*pip_install, "--editable", target)
    # pip would compile on one core. As with pip, a file that does not compile is no failure.
    subprocess.run([PYTHON, "-W", "ignore", "-m", "compileall", "-qq", "-j", "0", VENV, ROOT / "lib"])
    for old in VENV.glob("installed-*"):
        old.unlink()
    stamp.write_text(target, encoding="utf-8")


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 15):
        sys.exit("prmbook needs Python 3.15 or newer.")
    if arguments[:1] == ["test"]:
        install(".[test]")
        run_python("-m", "ruff", "check", ".")
        run_python("-m", "ruff", "format", "--check", ".")
        run_python("-c", "from importlinter.cli import lint_imports_command; lint_imports_command()", "--no-cache")
        run_python("-m", "mypy", "--num-workers=2")
        # Much of the suite is kernels starting, on one core. Two workers with a thread each fill two cores.
        os.environ["OMP_NUM_THREADS"] = "1"
        run_python("-m", "pytest", "--numprocesses=2", "--dist=loadfile", *arguments[1:])
    elif arguments[:1] == ["gpu"]:
        install(".[test]")
        os.environ.setdefault("PRMBOOK_TEST_DEVICE", "cuda")  # without a GPU the tests then fail, and do not skip
        run_python("-m", "pytest", "tests/engine/test_gpu.py")
        run_python(
            "-m", "prmbook", "speed", *(f"--set={each}" for each in GPU_BENCHMARK), *arguments[1:], directory=None
        )
    else:
        install(".")
        command = ["-m", "prmbook", *(arguments or ["run", "demo"])]
        if os.name == "posix":
            os.execv(PYTHON, [str(PYTHON), *command])  # so that `kill` reaches the command itself
        run_python(*command, directory=None)


if __name__ == "__main__":
    main(sys.argv[1:])
