"""Code steps, and the sandbox that runs them."""

import shlex
import sys
import time

import pytest

from prmbook.errors import PrmbookError
from prmbook.search import sandbox
from prmbook.search.context import SearchContext, get_step_texts
from prmbook.search.core import run_method
from prmbook.search.methods import METHODS
from prmbook.search.requests import ExecutionResult
from simulation import run_search, simulate_replies


@pytest.fixture(params=["monty", "command"])
def each_sandbox(request, monkeypatch):
    command = "" if request.param == "monty" else shlex.join([sys.executable, "-I", "-"])
    monkeypatch.setenv(sandbox.COMMAND_VARIABLE, command)


@pytest.mark.usefixtures("each_sandbox")
def test_step_runs_after_earlier_steps_and_returns_only_its_output():
    paths = [["x = 6\nprint(x)", "```python\nprint(x * 7)\nprint()\nprint('é')\n```"], ["print(y)"], ["x = ("]]
    paths += [["import not_there"], ["print('a' * 900)"]]
    success, name_error, syntax_error, import_error, truncated = sandbox.run_programs(paths)
    assert success == ExecutionResult("42\né")
    assert name_error == ExecutionResult("NameError: name 'y' is not defined", "error")
    assert (syntax_error.failure, import_error.failure) == ("error", "unsupported import")
    assert truncated.output.endswith("a [cut]")


def test_default_sandbox_blocks_files_network_and_environment_and_enforces_limits(tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("private", "utf-8")
    monkeypatch.setenv("PRMBOOK_API_KEY", "private")
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 0.2)
    programs = [
        f"print(open({str(tmp_path / 'mine.txt')!r}).read())",
        f"open({str(tmp_path / 'new.txt')!r}, 'w').write('x')",
        "import os\nprint(os.environ['PRMBOOK_API_KEY'])",
        "import socket",
        "import subprocess",
        "while True: pass",
        "x = [0] * 10**10",
        "while True: print('a' * 1000)",
    ]
    *failures, next_result = sandbox.run_programs([[program] for program in (*programs, "print(1)")])
    assert all(result.failure and "private" not in result.output for result in failures), failures
    assert next_result == ExecutionResult("1")
    assert not (tmp_path / "new.txt").exists()


@pytest.mark.usefixtures("each_sandbox")
def test_infinite_loop_fails_at_the_cpu_limit(monkeypatch):
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 1)
    timeout, next_result = sandbox.run_programs([["while True: pass"], ["print(1)"]])
    assert (timeout, next_result) == (
        ExecutionResult("TimeoutError: over 1 seconds of CPU time", "error"),
        ExecutionResult("1"),
    )
    assert not sandbox.is_outdated_timeout(timeout)
    assert sandbox.is_outdated_timeout(ExecutionResult("TimeoutError: time limit exceeded: 5.01s > 5s", "error"))


@pytest.mark.slow
@pytest.mark.usefixtures("each_sandbox")
def test_suspended_time_does_not_count_towards_the_cpu_limit(monkeypatch):
    measure_cpu_seconds, calls = sandbox._measure_cpu_seconds, []

    def suspend_once_and_measure(processes):
        calls.append(processes)
        if len(calls) == 2:  # the first poll while the step runs
            processes[-1].suspend()
            time.sleep(1.2)
            processes[-1].resume()
        return measure_cpu_seconds(processes)

    monkeypatch.setattr(sandbox, "CPU_SECONDS", 1)
    monkeypatch.setattr(sandbox, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(sandbox, "_measure_cpu_seconds", suspend_once_and_measure)
    assert sandbox.run_programs([["x = 0\nfor i in range(10**6):\n    x += 1\nprint(x)"]]) == [
        ExecutionResult("1000000")
    ]
    assert len(calls) >= 2


@pytest.mark.usefixtures("each_sandbox")
def test_wall_clock_timeout_raises_instead_of_failing_the_step(monkeypatch):
    monkeypatch.setattr(sandbox, "WALL_SECONDS", 0.1)
    with pytest.raises(PrmbookError, match="the sandbox is blocked or overloaded"):
        sandbox.run_programs([["while True: pass"]])


def test_launcher_timeout_status_raises_instead_of_failing_the_step(monkeypatch):
    monkeypatch.setenv(sandbox.COMMAND_VARIABLE, shlex.join([sys.executable, "-c", "raise SystemExit(124)"]))
    with pytest.raises(PrmbookError, match="exited with status 124"):
        sandbox.run_programs([["print(1)"]])


@pytest.mark.parametrize("command", ["no-such-program", shlex.join([sys.executable, "-c", "pass"])])
def test_check_sandbox_raises_for_a_broken_command(monkeypatch, command):
    monkeypatch.setenv(sandbox.COMMAND_VARIABLE, command)
    with pytest.raises(PrmbookError, match="sandbox"):
        sandbox.check_sandbox()


@pytest.mark.parametrize(("name", "keeps_failures"), [("rstar_math", False), ("alphamath", True)])
def test_rstar_math_drops_failed_code_steps_and_alphamath_keeps_them(name, keeps_failures):
    def handle_requests(requests):
        if requests[0].kind == "run":
            return sandbox.run_programs([request.steps for request in requests])
        if requests[0].kind != "sample":
            return simulate_replies(requests)
        code = ["print(nothing)", "x = 6\nprint(x)"], ["print(nothing)", "print('The answer is', x + 1)"]
        return [(code[len(request.steps)][request.sample_index % 2], 5, 0, bool(request.steps)) for request in requests]

    context = SearchContext("p", 2000, uses_code_steps=True)
    path = run_search(run_method(METHODS[name].search, context), handle_requests)
    assert any(node.path[-1].failure for node in context.trees[0].iter_descendants()) == keeps_failures
    assert bool(context.fired["code: dropped"]) != keeps_failures
    if not keeps_failures:
        assert get_step_texts(path) == (
            "x = 6\nprint(x)\n\nOutput: 6",
            "print('The answer is', x + 1)\n\nOutput: The answer is 7",
        )
