"""Parsing on several cores. Arrow's and NumPy's functions let go of Python's lock."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import pyarrow as pa

#: Work on fewer cells than this is mostly Python's, and gains nothing from a thread.
_WORTH_A_THREAD = 2**15
_PARTS_A_THREAD = 8


def in_threads[T, R](
    function: Callable[[T], R], parts: Iterable[T], cells: int = _WORTH_A_THREAD
) -> Iterator[R]:
    """`map`, for parts of about so many `cells`. Only a few parts are taken ahead of their turn."""
    if cells < _WORTH_A_THREAD or (threads := pa.cpu_count()) == 1:
        yield from map(function, parts)
        return
    with ThreadPoolExecutor(threads) as pool:
        for group in batched(parts, _PARTS_A_THREAD * threads):
            yield from pool.map(function, group) if group[1:] else map(function, group)
