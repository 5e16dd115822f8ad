"""Settings of the allocator and the garbage collector, for a process that runs a model."""

import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
YOUNG_OBJECTS = 100_000


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, so that each layer would fault its activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        for setting, megabytes in ((M_MMAP_THRESHOLD, 32), (M_TRIM_THRESHOLD, 256), (M_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(setting, megabytes << 20)


def collect_rarely() -> None:
    """Imports and decoding make many small objects. Python would take that for growth, and walk all of torch's."""
    gc.set_threshold(YOUNG_OBJECTS)
