"""Run model-generated code without the user's privileges: in Monty, or by the user's sandbox command."""

import os
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version

import psutil
from pydantic_monty import CollectString, Monty, MontyCrashedError, MontyError, ResourceLimits

from prmbook.errors import PrmbookError
from prmbook.records import compute_digest
from prmbook.search.requests import ExecutionResult

# Passes `--sandbox` to notebook kernels. Study files are shared, so they cannot set a command.
COMMAND_VARIABLE = "PRMBOOK_SANDBOX"
CPU_SECONDS = 5  # for one program
STARTUP_CPU_SECONDS = 25  # added for the processes of a command, which include its container runtime
WALL_SECONDS = 600  # exceeding it stops the run, and is never stored as a step's result
POLL_SECONDS = 0.05
LIMITS: ResourceLimits = {"max_memory": 2**28, "max_total_sleep_secs": 0}
# The exit statuses of `timeout` and `docker run` when they stop the program or cannot start it.
LAUNCHER_STATUSES = (124, 125, 126, 127)
# A container's processes are not children of the command, so the program also sets its own CPU limit.
PREAMBLE = """\
def _limit_cpu_time():
    import os, resource, signal, time
    def exit_on_timeout(*_):
        os.write(2, {message!r})
        os._exit(1)
    signal.signal(signal.SIGXCPU, exit_on_timeout)
    limit = round(time.process_time()) + {seconds}
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit + 1))
try:
    _limit_cpu_time()
except Exception:  # Windows has no `resource` module
    pass
"""
MAX_OUTPUT_BYTES = 2**16  # per program
MAX_STEP_OUTPUT = 500  # characters appended to a step
STEP_MARKER = "-- the new step --"
CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)


def get_identity() -> str:
    return compute_digest(os.environ.get(COMMAND_VARIABLE) or f"monty {version('pydantic-monty')}")


def _build_failure(message: str) -> ExecutionResult:
    is_import_error = message.startswith(("ModuleNotFoundError", "ImportError"))
    return ExecutionResult(message, "unsupported import" if is_import_error else "error")


def _get_timeout_message() -> str:
    return f"TimeoutError: over {CPU_SECONDS} seconds of CPU time"


def is_outdated_timeout(result: ExecutionResult) -> bool:
    """Return whether a stored `result` is a timeout under any limit other than CPU_SECONDS."""
    is_timeout = result.failure and re.search("timeout|timed out", result.output, re.I)
    return bool(is_timeout) and result.output != _get_timeout_message()


def _list_process_tree(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [*root.children(recursive=True), root]
    return []


def _measure_cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    seconds = 0.0
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


@contextmanager
def _limit_time(pid: int, cpu_seconds: float) -> Iterator[None]:
    """Kill the process tree of `pid` at a limit. Raise TimeoutError at `cpu_seconds`, PrmbookError at WALL_SECONDS."""
    root, finished, errors = psutil.Process(pid), threading.Event(), list[Exception]()
    cpu_deadline, wall_deadline = _measure_cpu_seconds([root]) + cpu_seconds, time.monotonic() + WALL_SECONDS

    def watch_process() -> None:
        while not errors and not finished.wait(POLL_SECONDS):
            if _measure_cpu_seconds(_list_process_tree(root)) > cpu_deadline:
                errors.append(TimeoutError())
            elif time.monotonic() > wall_deadline:
                cause = f"A code step ran for {WALL_SECONDS} s without using its {CPU_SECONDS} s of CPU time"
                errors.append(PrmbookError(f"{cause}: the sandbox is blocked or overloaded. Finished work is kept."))
        if errors:
            kill_processes()

    def kill_processes() -> None:
        for process in _list_process_tree(root):
            with suppress(psutil.Error):
                process.kill()

    watchdog = threading.Thread(target=watch_process, daemon=True)
    watchdog.start()
    try:
        yield
    except KeyboardInterrupt:
        kill_processes()
        raise
    finally:
        finished.set()
        watchdog.join()
        if errors:
            raise errors[0] from None


def _run_in_monty(pool: Monty, program: str, is_retry: bool = False) -> ExecutionResult:
    """Run `program` with no mounts and no host functions, so that it has no file or network access."""
    collector = CollectString(MAX_OUTPUT_BYTES)
    try:
        # Monty's own duration limit uses wall time, except on Linux.
        with pool.checkout(limits=LIMITS) as session:
            assert session.worker_pid
            with _limit_time(session.worker_pid, CPU_SECONDS):
                session.feed_run(program, print_callback=collector)
    except TimeoutError:
        return _build_failure(_get_timeout_message())
    except MontyError as error:
        if isinstance(error, MontyCrashedError) and not is_retry:  # the worker may have been killed from outside
            return _run_in_monty(pool, program, is_retry=True)
        has_type_name = re.match(r"\w+Error", str(error))
        return _build_failure(str(error) if has_type_name else f"{type(error.exception()).__name__}: {error}")
    return ExecutionResult(collector.output)


def _run_with_command(command: str, program: str, is_retry: bool = False) -> ExecutionResult:
    """Run `command` with `program` on its standard input."""
    preamble = PREAMBLE.format(message=f"\n{_get_timeout_message()}".encode(), seconds=CPU_SECONDS)
    with tempfile.TemporaryFile() as log_file:
        try:
            process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=log_file, stderr=log_file)
        except (OSError, ValueError) as error:
            raise PrmbookError(f"--sandbox {command!r} cannot be started: {error}") from None
        try:
            with process, _limit_time(process.pid, CPU_SECONDS + STARTUP_CPU_SECONDS):
                process.communicate((preamble + program).encode())
        except TimeoutError:
            return _build_failure(_get_timeout_message())
        is_oversized = log_file.tell() > MAX_OUTPUT_BYTES
        log_file.seek(0)
        text = log_file.read(MAX_OUTPUT_BYTES).decode(errors="replace")
    last_line = text.strip().rpartition("\n")[2]
    if process.returncode in LAUNCHER_STATUSES:
        raise PrmbookError(
            f"--sandbox exited with status {process.returncode}, which means a wall-clock timeout or a failed start "
            f"(last output: {last_line[:200]!r}). Finished work is kept; run the same command to resume."
        )
    if process.returncode < 0 and not is_retry:  # the signal may have come from outside
        return _run_with_command(command, program, is_retry=True)
    if is_oversized:
        return _build_failure(f"MemoryError: printed over {MAX_OUTPUT_BYTES:,} bytes")
    return _build_failure(last_line) if process.returncode else ExecutionResult(text)


def _extract_last_output(result: ExecutionResult) -> ExecutionResult:
    """Return `result` with only the last step's output, truncated and without blank lines, which would end the step."""
    text = re.sub(r"\n\s*\n", "\n", result.output.rpartition(STEP_MARKER)[2]).strip()
    return result._replace(output=text if len(text) <= MAX_STEP_OUTPUT else f"{text[:MAX_STEP_OUTPUT]} [cut]")


def run_programs(paths: Sequence[Sequence[str]]) -> list[ExecutionResult]:
    """Run each path of code steps as one program, and return the result of its last step."""
    programs = [CODE_FENCE.sub("", "\n".join([*earlier, f"print({STEP_MARKER!r})", last])) for *earlier, last in paths]
    if command := os.environ.get(COMMAND_VARIABLE):
        return [_extract_last_output(_run_with_command(command, program)) for program in programs]
    with Monty(max_processes=1) as pool:
        return [_extract_last_output(_run_in_monty(pool, program)) for program in programs]


def check_sandbox() -> None:
    """Raise PrmbookError if the sandbox cannot run Python. Otherwise every step would fail, as with a poor policy."""
    if (result := run_programs([["print(6 * 7)"]])[0]) != ExecutionResult("42"):
        raise PrmbookError(f"The sandbox must run Python from stdin, but print(6 * 7) gave {result.output!r}.")
