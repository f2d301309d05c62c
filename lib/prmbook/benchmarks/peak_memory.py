"""Measure peak memory use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


@contextmanager
def track_peak_memory() -> Iterator[list[float]]:
    """Yield a list whose item is the peak in bytes: reserved by torch on a GPU, else resident less mapped files."""
    peak, stop_event, process = [0.0], threading.Event(), psutil.Process()

    def poll_memory() -> None:
        while not stop_event.wait(0.005):
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - getattr(memory, "shared", 0))

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield peak
    finally:
        stop_event.set()
        thread.join()
    if torch.cuda.is_available():
        peak[0] = torch.cuda.max_memory_reserved()
