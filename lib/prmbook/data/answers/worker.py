"""Run math-verify in a subprocess, which can be killed on any platform and during any computation."""

import contextlib
import multiprocessing
import signal
import sys
import time
from typing import Any

import psutil

from prmbook.errors import PrmbookError

POLL_SECONDS = 0.05


def _serve_requests(connection: Any, cpu_seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    from prmbook.data.answers import symbolic

    symbolic.patch_math_verify()
    verdict = None
    with contextlib.suppress(EOFError, OSError):  # the parent has exited
        while True:
            connection.send((verdict, time.process_time()))
            gold, answer = connection.recv()
            if sys.platform != "win32":  # ends an unbounded computation if the parent was killed
                signal.setitimer(signal.ITIMER_PROF, 2 * cpu_seconds + 10)
            verdict = symbolic.is_equivalent(gold, answer)


class VerifierProcess:
    """A math-verify subprocess, started on first use. The limit is CPU time, so machine load causes no timeout."""

    def __init__(self, cpu_seconds: float) -> None:
        self.cpu_seconds = cpu_seconds
        self._process: Any = None
        self._connection: Any = None
        self._cpu_used = 0.0

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        connection, child_connection = context.Pipe()
        process = context.Process(target=_serve_requests, args=(child_connection, self.cpu_seconds), daemon=True)
        process.start()
        child_connection.close()
        self._process, self._connection = process, connection
        _, self._cpu_used = connection.recv()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _request_verdict(self, gold: str, answer: str) -> bool:
        if self._process is None:
            self._start()
        self._connection.send((gold, answer))
        while not self._connection.poll(POLL_SECONDS):
            times = psutil.Process(self._process.pid).cpu_times()
            if times.user + times.system - self._cpu_used > self.cpu_seconds:
                raise TimeoutError(f"Comparing {answer} with {gold} took over {self.cpu_seconds} s of CPU time.")
        verdict, self._cpu_used = self._connection.recv()
        return bool(verdict)

    def is_equivalent(self, gold: str, answer: str) -> bool:
        """Return math-verify's verdict, or raise TimeoutError. Restart the process once if it was killed."""
        for _ in range(2):
            try:
                return self._request_verdict(gold, answer)
            except EOFError, ConnectionError, psutil.NoSuchProcess:
                self.close()
            except BaseException:
                self.close()  # otherwise a late reply would be read as the next one
                raise
        raise PrmbookError(
            f"The math-verify process exited twice while comparing {answer} with {gold}. It may be out of memory. "
            'A script must use Checker under `if __name__ == "__main__":`.'
        )
