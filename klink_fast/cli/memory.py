"""The allocator and the garbage collector, which a command may set since the process is its own."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.


def keep_freed_memory() -> None:
    """Have glibc reuse activations of up to 32 MiB, and keep up to 1 GiB that is free.

    It would hand them back after each step, and faulting them in again can take a third of a CPU's
    time. The user's own settings stand.
    """
    chosen = os.environ.keys() & {
        "MALLOC_TRIM_THRESHOLD_",
        "MALLOC_MMAP_THRESHOLD_",
        "GLIBC_TUNABLES",
    }
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**30)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector from the objects made here, now and at exit.

    Searching those of torch and scikit-learn would take a quarter of a short command's time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
