"""The `prmbook` command. Its imports are lazy, so that `--help` is instant."""

import argparse
import io
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from prmbook import paths
from prmbook.errors import PrmbookError
lazy from prmbook.benchmarks.command import measure_speed
lazy from prmbook.runner.book_export import export_book
lazy from prmbook.runner.check import check_study
lazy from prmbook.runner.kernels import share_imports
lazy from prmbook.runner.pipeline import analyse_results, complete_run, describe_run
lazy from prmbook.runner.run import Run
lazy from prmbook.runner.study_types import open_run
lazy from prmbook.search.sandbox import COMMAND_VARIABLE
lazy from prmbook.storage.run_directory import contains_run


def _open_run(arguments: argparse.Namespace) -> Run:
    if arguments.sandbox:
        os.environ[COMMAND_VARIABLE] = arguments.sandbox
    # Paths are resolved here: in the book's `notebooks/`, `open_run` would resolve them against the parent directory.
    study = str(Path(arguments.study).resolve()) if Path(arguments.study).is_file() else arguments.study
    return open_run(study, arguments.set, arguments.out and Path(arguments.out).resolve())


def _resolve_output_directory(arguments: argparse.Namespace, default_name: str) -> Path:
    return Path(arguments.out or paths.get_outputs_directory() / default_name).resolve()


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _handle_run(arguments: argparse.Namespace) -> None:
    run = _open_run(arguments)
    with share_imports(for_models=bool(run.study.models) and not run.study.shards):
        _print_lines(describe_run(run))
        complete_run(run, arguments.arm)
        print(f"Report: {analyse_results([run.output_directory], run.output_directory)}")


def _handle_check(arguments: argparse.Namespace) -> None:
    run = _open_run(arguments)
    _print_lines(describe_run(run))
    _print_lines(check_study(run, arguments.seconds))


def _handle_analyse(arguments: argparse.Namespace) -> None:
    first, *others = map(Path, arguments.files)
    is_in_place = contains_run(first) and not (others or arguments.set or arguments.out)
    output_directory = first.resolve() if is_in_place else _resolve_output_directory(arguments, "analysis")
    with share_imports():
        print(f"Report: {analyse_results(arguments.files, output_directory, arguments.set)}")


def _handle_book(arguments: argparse.Namespace) -> None:
    print(f"Book: {export_book(_resolve_output_directory(arguments, 'book'), arguments.full)}")


def _handle_speed(arguments: argparse.Namespace) -> None:
    print(*measure_speed(_resolve_output_directory(arguments, "speed"), arguments.set), sep="\n")


def _handle_lab(arguments: argparse.Namespace) -> None:
    root = paths.ROOT
    if root == Path(__file__).resolve().parent:  # edits and outputs must not go into an installed package
        _handle_init(argparse.Namespace(dir=(root := Path.cwd())))
    options = [
        f"--ServerApp.root_dir={root}",
        "--LabApp.default_url=/lab/tree/notebooks/01_tour.py",
        f"--LabApp.app_settings_dir={Path(__file__).with_name('lab')}",  # opens .py files as notebooks
    ]
    # The default kernel spec runs `python`, which must resolve to this interpreter.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command = [sys.executable, "-m", "jupyterlab", *options, *arguments.options]
    if os.name == "posix":
        sys.stdout.flush()
        os.execv(sys.executable, command)  # so that Ctrl-C and `kill` reach only Jupyter
    signal.signal(signal.SIGINT, lambda *_: None)  # Jupyter receives the same Ctrl-C, and handles it
    sys.exit(subprocess.call(command))


def _handle_init(arguments: argparse.Namespace) -> None:
    sources = [*paths.NOTEBOOKS.glob("*.py"), *paths.PARAMS.glob("*.yaml")]
    targets = {source: Path(arguments.dir) / source.relative_to(paths.ROOT) for source in sources}
    if existing := [target for target in targets.values() if target.exists()]:
        raise PrmbookError(f"{existing[0]} already exists, so nothing was copied. Use another directory.")
    for source, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    print(f"Copied {len(targets)} notebooks and studies to {arguments.dir}. Commands run there use them.")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="prmbook", description="Does this change make a grader better?")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    study = argparse.ArgumentParser(add_help=False)
    study.add_argument("study", metavar="STUDY", help="a YAML path, a bundled name such as demo, or a run directory")
    study.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="e.g. data.per_subset=10")
    study.add_argument("--out", default="", metavar="DIR", help="default: outputs/<name>")
    study.add_argument("--sandbox", metavar="COMMAND", help="for code steps: runs the Python on its standard input")

    run = commands.add_parser("run", parents=[study], help="run or resume a study, and write its report")
    run.add_argument("--arm", action="append", default=[], metavar="NAME", help="score only these arms")
    run.set_defaults(handler=_handle_run)
    check = commands.add_parser("check", parents=[study], help="validate, probe the model, estimate the cost")
    check.add_argument("--seconds", type=float, default=60, help="length of the pilot, for all arms together")
    check.set_defaults(handler=_handle_check)
    analyse = commands.add_parser("analyse", help="tables and report from recorded results, with no model")
    analyse.add_argument("files", nargs="+", metavar="FILE", help="predictions, step scores or runs; and their data")
    analyse.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="e.g. threshold.tune_on=gsm8k")
    analyse.add_argument("--out", default="", metavar="DIR", help="default: the run directory, or outputs/analysis")
    analyse.set_defaults(handler=_handle_analyse)
    lab = commands.add_parser("lab", help="open the book in JupyterLab, which receives any options")
    lab.set_defaults(handler=_handle_lab)
    book = commands.add_parser("book", help="run every notebook, and export them as linked offline pages")
    book.add_argument("--out", default="", metavar="DIR", help="default: outputs/book")
    book.add_argument("--full", action="store_true", help="annotate, search, self-train and time at full size")
    book.set_defaults(handler=_handle_book)
    speed = commands.add_parser("speed", help="time scoring and sampling on this machine, beside vLLM if it is given")
    speed.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a parameter of notebook 16")
    speed.add_argument("--out", default="", metavar="DIR", help="default: outputs/speed")
    speed.set_defaults(handler=_handle_speed)
    init = commands.add_parser("init", help="copy the notebooks and studies to a directory, to edit them")
    init.add_argument("dir", metavar="DIR")
    init.set_defaults(handler=_handle_init)
    return parser


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not represent a path
    parser = _build_parser()
    arguments, options = parser.parse_known_args(argv)
    if options and arguments.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    arguments.options = options
    try:
        arguments.handler(arguments)
    except (PrmbookError, OSError) as error:
        print("\nprmbook:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nprmbook: interrupted. Finished rows are kept; run the same command to resume.", file=sys.stderr)
        return 130
    return 0
