"""`prmbook lab`, driven through a browser."""

import os
import select
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from prmbook.cli import main

pytestmark = pytest.mark.slow

pty = pytest.importorskip("pty")
OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--IdentityProvider.token=test"),
    *("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly"),
]


@pytest.fixture
def lab(tmp_path):
    """The server's process, its URL, and the parent end of its terminal."""
    main(["init", str(tmp_path)])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {f"JUPYTERLAB_{name}_DIR": str(tmp_path / f".{name}") for name in ("SETTINGS", "WORKSPACES")}
    terminal, child_terminal = pty.openpty()
    command = [sys.executable, "-m", "prmbook", "lab", *OPTIONS, f"--port={port}"]
    streams = {"stdin": child_terminal, "stdout": child_terminal, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | environment, start_new_session=True, **streams)
    deadline = time.monotonic() + 60
    while socket.socket().connect_ex(("127.0.0.1", port)):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    yield server, f"http://127.0.0.1:{port}/?token=test", terminal
    if server.poll() is None:
        for process in psutil.Process(server.pid).children(recursive=True):
            process.kill()
        server.kill()
    server.wait()


def click_menu_item(page, name, item):
    page.click(f".lm-MenuBar-itemLabel:text-is('{name}')")
    page.click(f".lm-Menu-itemLabel:text-matches('^{item}') >> nth=0")


def grade_in_widget(page, problem, solution, expected):
    page.fill(".widget-textarea textarea >> nth=0", problem)
    page.fill(".widget-textarea textarea >> nth=1", solution)
    page.click("button:has-text('Grade')")
    page.get_by_text(expected).first.wait_for()
    return page.inner_text(".widget-output")


def test_lab_runs_and_saves_tour_and_handles_sigint_and_sigterm(lab, tmp_path, browser):
    server, url, terminal = lab
    tour, page = tmp_path / "notebooks" / "01_tour.py", browser.new_page(viewport={"width": 1400, "height": 7000})
    original = tour.read_bytes(), tour.stat().st_mtime_ns
    page.set_default_timeout(120_000)
    page.goto(url)
    page.wait_for_selector(".jp-Notebook h1:has-text('A tour')")
    page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]")
    click_menu_item(page, "Run", "Run All Cells")
    page.wait_for_selector(".jp-OutputArea .said")

    page.select_option(".widget-dropdown select", label="E: pocket with retrieved references, judged in words")
    problem = "Tom has $20. He buys a pen for $5. What is left?"
    output = grade_in_widget(page, problem, "That leaves $20 - $5 = $19.", f"Question: {problem}")
    assert output.count(problem) == 2, "above the steps, and in the prompt"
    assert not page.locator(".widget-output mjx-container").count()
    page.select_option(".widget-dropdown select", index=0)
    assert page.inner_text(".widget-output").startswith("Graded under arm E: ")
    assert grade_in_widget(page, "p", " ", "The solution is empty.").strip() == "The solution is empty."
    assert grade_in_widget(page, "", "s", "The problem is empty.").strip() == "The problem is empty."
    assert len(grade_in_widget(page, "p", "1" * 9000, "The solution is too long").strip().splitlines()) == 1

    click_menu_item(page, "File", "Save ")
    while tour.stat().st_mtime_ns == original[1]:
        page.wait_for_timeout(200)
    page.wait_for_timeout(500)
    assert tour.read_bytes() == original[0]
    assert not list(tmp_path.rglob("notebooks/*.ipynb"))

    os.killpg(server.pid, signal.SIGINT)
    terminal_output = b""
    while b"(y/[n])?" not in terminal_output:
        assert select.select([terminal], [], [], 10)[0]
        terminal_output += os.read(terminal, 4096)
    os.write(terminal, b"n\n")
    assert "Graded under arm A: " in grade_in_widget(page, "Still there?", "Yes.", "Question: Still there?")
    kernels = psutil.Process(server.pid).children(recursive=True)
    server.terminate()
    server.wait(30)
    assert kernels
    assert not psutil.wait_procs(kernels, timeout=10)[1]
