"""Long loops over blocks of arrays, which show their progress and may use several cores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import cache, partial
from itertools import islice
from math import prod
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from graphjson._ir import Dims
from graphjson._os.host import host_memory
from graphjson._os.progress import progress

T = TypeVar("T")
R = TypeVar("R")
Index = tuple[slice, ...]

#: Threads wait for the interpreter's lock between NumPy's calls, so only long calls keep many of them busy.
_ELEMENTS_FOR_EACH_THREAD = 2**15
#: A thread may hold sixteen arrays of float64, besides its stack, heap and BLAS buffer.
_BYTES_FOR_EACH_ELEMENT, _BYTES_FOR_EACH_THREAD = 128, 2**27
#: The limit on BLAS may be the whole process's, so one loop at a time changes it.
_CHANGING_BLAS = Lock()


def blocks(shape: Dims, size: int = 2**16) -> Iterator[Index]:
    """Cuts an array into blocks of at most `size` elements."""
    if 0 in shape:
        return
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= size)
    step = size // prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            inner = (slice(0, extent) for extent in shape[axis + 1 :])
            yield *(slice(n, n + 1) for n in outer), slice(start, start + step), *inner


def tracked(items: Sequence[T], label: str, unit: str) -> Iterator[T]:
    if len(items) < 2:
        yield from items
        return
    with progress(label, len(items), unit) as bar:
        for item in items:
            yield item
            bar.update()


def in_threads(work: Callable[[T], R], items: Sequence[T], size: int, label: str, unit: str) -> Iterator[R]:
    """Yields the result for each item in order. `size` counts the elements of a typical item's arrays.

    The threads take the place of BLAS's own, so OMP_NUM_THREADS limits them too. They use at most a quarter of the
    memory, and an error or Ctrl-C waits only for the items that have been started.
    """
    affordable = host_memory() // 4 // (_BYTES_FOR_EACH_ELEMENT * size + _BYTES_FOR_EACH_THREAD)
    useful = min(len(items), size // _ELEMENTS_FOR_EACH_THREAD, affordable)
    if useful < 2 or (cores := _blas_threads()) < 2 or not _CHANGING_BLAS.acquire(blocking=False):
        yield from map(work, tracked(items, label, unit))
        return
    with ExitStack() as stack:
        stack.callback(_CHANGING_BLAS.release)
        threads, limit_blas = min(useful, cores), partial(_blas().limit, limits=1)
        stack.enter_context(limit_blas())
        pool = ThreadPoolExecutor(threads, initializer=limit_blas)  # MKL has a limit for each thread
        stack.callback(pool.shutdown, cancel_futures=True)
        futures = (pool.submit(copy_context().run, work, item) for item in items)  # the context holds np.errstate
        pending = deque(islice(futures, 2 * threads))
        for _ in tracked(items, label, unit):
            yield pending.popleft().result()
            pending.extend(islice(futures, 1))


def _blas_threads() -> int:
    """Returns 1 for a BLAS that cannot be limited, which is then left to use the cores itself."""
    return min((library["num_threads"] or 1 for library in _blas().info()), default=1)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    return ThreadpoolController().select(user_api="blas")
