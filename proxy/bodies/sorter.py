"""Sorting millions of named values, in a small part of the memory that their objects would take.

Each batch is sorted and packed into blocks of bytes. Reading merges the batches, and so unpacks
only one block of each at a time.
"""

import heapq
import marshal
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Generic, TypeVar

Value = TypeVar("Value", bytes, bytes | list[bytes])

_BLOCK = 256  # Values in a block. The number is arbitrary.
_NAME = itemgetter(0)


class Sorter(Generic[Value]):
    """Takes batches, and can then be read once. Equal names stay in the order they were added."""

    def __init__(self) -> None:
        self._batches: list[Iterable[tuple[str, Value]]] = []

    def add(self, batch: list[tuple[str, Value]]) -> None:
        batch.sort(key=_NAME)
        if len(batch) <= _BLOCK:
            self._batches.append(batch)
        else:
            blocks = [marshal.dumps(batch[at : at + _BLOCK]) for at in range(0, len(batch), _BLOCK)]
            self._batches.append(chain.from_iterable(map(marshal.loads, blocks)))

    def __iter__(self) -> Iterator[tuple[str, Value]]:
        if len(self._batches) == 1:
            return iter(self._batches[0])
        return iter(heapq.merge(*self._batches, key=_NAME))
