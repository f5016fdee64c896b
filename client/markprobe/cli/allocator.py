"""Configures the C allocator of a long-running service process."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
"""The `mallopt` parameters, from glibc's `malloc.h`."""
MMAP_THRESHOLD_BYTES = 32 * 2**20
"""glibc's maximum on 64-bit platforms."""
TRIM_THRESHOLD_BYTES = 64 * 2**20


def configure_allocator() -> None:
    """Make glibc reuse freed logit buffers, from one arena. Call this before the server starts its threads.

    By default, glibc returns large buffers to the kernel, so each copy of a logit vector causes page faults. It also
    creates up to eight arenas per core, which would each retain their freed buffers.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_ARENA_MAX, 1)
        libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
