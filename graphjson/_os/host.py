"""Finds how much memory and how many cores this process may use."""

import os
import sys
from functools import cache
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@cache
def host_memory() -> int:
    """Returns, in bytes, the least of the machine's memory, its container's limit, and what `ulimit` allows."""
    if sys.platform == "win32":
        return 2**40  # Windows does not overcommit, so an allocation that is too large fails cleanly
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if _CONTAINER_LIMIT.exists() and (container := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(container))
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)


def host_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
