"""How much memory this process may still take, and advice to the kernel about pages."""

import ctypes
import gc
import mmap
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MADV_HUGEPAGE = 14
MADV_POPULATE_WRITE = 23

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200

# By cgroup version: the mount point, the limit, the use, and the page cache that can be dropped.
_V1 = ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file")
_V2 = ("/sys/fs/cgroup", "memory.max", "memory.current", "{}_file")


def advise(address: int, size: int, advice: int) -> bool:
    """`madvise` on the whole pages of a range. Unlike `mmap.madvise`, it lets other threads run."""
    skip = -address % mmap.PAGESIZE
    return sys.platform == "linux" and size > skip and _libc.madvise(address + skip, size - skip, advice) == 0


def view_of(address: int, size: int) -> memoryview:
    """The caller keeps the memory alive."""
    view: memoryview = _from_memory(address, size, _WRITABLE) if size else memoryview(bytearray())
    return view


@contextmanager
def without_collections() -> Iterator[None]:
    """Around work that makes objects for each tensor. Python would search its whole heap for cycles again and again."""
    if was_enabled := gc.isenabled():  # or a thread could turn it off just after another has turned it on for good
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def available_memory() -> int:
    return min(available_by_limit().values())


def available_by_limit() -> dict[str, int]:
    """On the node, and in each cgroup that limits this process, by a name that is the same in all who share it."""
    return {"node": psutil.virtual_memory().available} | dict(_cgroup_headroom())


def mappable_size() -> int:
    """The largest shared file that this process can make and map, and still leave training its address space."""
    sizes = [psutil.virtual_memory().total]
    if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        sizes.append(limit)
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        sizes.append((limit - psutil.Process().memory_info().vms) // 3)
    return min(sizes)


def _cgroup_headroom() -> Iterator[tuple[str, int]]:
    lines = []
    with suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache = _V1 if controllers else _V2
        for group in (Path(path), *Path(path).parents):
            folder = Path(mount + str(group))
            with suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                headroom = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                headroom += sum(int(stats.get(cache.format(kind), 0)) for kind in ("active", "inactive"))
                if headroom < psutil.virtual_memory().total:  # version 1 gives "no limit" as a huge number
                    yield str(folder.stat().st_ino), max(0, headroom)  # containers each see another path
