"""Start a notebook's kernel in this interpreter; on Linux, from a fork server that has preloaded the slow imports."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from multiprocessing import forkserver, get_context, parent_process
from pathlib import Path
from types import ModuleType
from typing import Any
lazy from unittest.mock import patch

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning import LocalProvisioner
lazy import numpy as np
lazy from ipykernel import kernelapp

from prmbook.errors import PrmbookError

ANALYSIS_MODULES = ["ipykernel.kernelapp", "prmbook.report.builders", "prmbook.report.figures", "sklearn.metrics"]
MODEL_MODULES = ["prmbook.runner.study_types", "prmbook.model", "prmbook.engine.model_runner", "bitsandbytes"]
GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # an import may initialize a GPU, which no fork can then use
KERNEL_ENVIRONMENT = {
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",  # ipykernel's default, which it sets too late for us
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # the command has done any download
}
# tqdm's default lock is a named semaphore, which Python reports as leaked when a kernel is killed.
STARTUP_CODE = "import threading, tqdm; tqdm.tqdm.set_lock(threading.RLock()); del threading, tqdm"

should_fork = ContextVar("should_fork", default=False)


@contextmanager
def run_fork_server(modules: Sequence[str]) -> Iterator[None]:
    """Run multiprocessing's fork server, which imports `modules` in the background. One that is running is reused."""
    server: Any = forkserver._forkserver  # multiprocessing has no public function that stops it
    if server._forkserver_pid:
        yield
        return
    forkserver.set_forkserver_preload(["prmbook.runner.fork_server_setup", __name__, *modules], on_error="fail")
    with patch.dict(os.environ, KERNEL_ENVIRONMENT, PYTHONSAFEPATH="1"):  # a user's random.py must not be imported
        forkserver.ensure_running()
    try:
        yield
    finally:
        os.kill(server._forkserver_pid, signal.SIGKILL)  # it would finish its imports, then spend a second on exit
        server._stop()
        forkserver.set_forkserver_preload(["__main__"])  # the default


@contextmanager
def share_imports(for_models: bool = False) -> Iterator[None]:
    """On Linux, fork the kernels that start in this context. The outermost `for_models` decides if torch is shared."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            preloads_models = for_models and not any(Path(device).exists() for device in GPU_DEVICES)
            stack.enter_context(run_fork_server(ANALYSIS_MODULES + (MODEL_MODULES if preloads_models else [])))
            stack.enter_context(should_fork.set(True))
        yield


def _exit_with_parent() -> None:
    parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run_kernel(arguments: list[str], environment: dict[str, str]) -> None:
    """Run ipykernel in a forked process. multiprocessing has already set the command's working directory."""
    os.setsid()  # the provisioner signals the kernel's process group
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # With a parent handle, ipykernel prints no connection banner, and also exits if the fork server dies.
    kernelapp.launch_new_instance([*arguments, f"--IPKernelApp.parent_handle={os.getppid()}"])


class _ForkingProvisioner(LocalProvisioner):
    """A provisioner whose `process` is a multiprocessing.Process instead of a Popen."""

    process: Any

    async def launch_kernel(self, cmd: list[str], **_: Any) -> Any:
        arguments = cmd[cmd.index("-f") :], os.environ | KERNEL_ENVIRONMENT
        process = get_context("forkserver").Process(target=_run_kernel, args=arguments)
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            process.start()  # the child would run the real main module again
        except OSError, EOFError:
            raise PrmbookError("The fork server failed to start a kernel. See its error above.") from None
        finally:
            sys.modules["__main__"] = main_module
        self.process, self.pid, self.pgid = process, process.pid, process.pid  # type: ignore[assignment]
        return self.connection_info

    async def poll(self) -> int | None:
        return self.process.exitcode if self.process else 0

    async def wait(self) -> int | None:
        if self.process:
            self.process.join()
        self.process = None
        return 0


class NotebookKernel(AsyncKernelManager):
    def __init__(self, socket_directory: Path) -> None:
        # With no directories to search, `python3` can only mean this interpreter.
        super().__init__(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        self.clients: list[Any] = []
        if os.name == "posix":
            self.transport, self.ip = "ipc", str(socket_directory / "kernel")
        if should_fork.get():
            self.provisioner = _ForkingProvisioner(kernel_spec=self.kernel_spec, parent=self)

    def client(self, **options: Any) -> Any:
        self.clients.append(super().client(**options))
        return self.clients[-1]

    def close(self) -> None:
        """Stop the clients and kill the kernel. nbclient leaves this to the creator of the kernel manager."""
        for client in self.clients:
            client.stop_channels()
        if self.has_kernel:
            self.provisioner.process.kill()  # type: ignore[union-attr]
            self.cleanup_connection_file()

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        extra_arguments = [*options.pop("extra_arguments", ()), f"--IPKernelApp.code_to_run={STARTUP_CODE}"]
        await super().start_kernel(extra_arguments=extra_arguments, **options)
        # nbclient's SIGINT handler shuts the kernel down during the running cell, which looks like a crash.
        # Python's default handler raises KeyboardInterrupt instead.
        if threading.current_thread() is threading.main_thread():  # false when a notebook runs a notebook
            signal.signal(signal.SIGINT, signal.default_int_handler)
