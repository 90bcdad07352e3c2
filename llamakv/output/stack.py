"""Run native code that recurses as deep as its input says, on a stack that holds it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_resizing = threading.Lock()


def on_stack_of(mebibytes: int, job: Callable[[], T]) -> T:
    """Only the part of the stack that is used takes memory, and only until the job ends."""
    with ThreadPoolExecutor(1, "llamakv-grammar") as thread:
        with _resizing:  # Python has one size for all threads that start.
            usual = threading.stack_size(mebibytes << 20)
            try:
                done = thread.submit(job)
            finally:
                threading.stack_size(usual)
        return done.result()
