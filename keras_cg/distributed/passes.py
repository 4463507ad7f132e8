"""Map and reduce operations over the chunks of a dataset, on all replicas."""

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
from keras import ops

from keras_cg.backend import backend
from keras_cg.backend.protocol import Replicas, Tensor
from keras_cg.distributed.workers import Workers


class ChunkIndex(NamedTuple):
    """A chunk's replica and position in the subset, as host values."""

    replica: int
    position: int


ChunkFunction = Callable[[ChunkIndex, Any], Tensor]


class Shards(Protocol):
    """Chunks, assigned round-robin to the replicas."""

    def __len__(self) -> int: ...

    def iterate_chunks(
        self, replica: int, padded: bool = False, replica_count: int | None = None
    ) -> Iterator[tuple[ChunkIndex, Any]]: ...


class Passes:
    """Applies a function to chunks, on all replicas."""

    def __init__(self, replicas: Replicas, mode: str) -> None:
        self.replicas, self.mode = replicas, mode
        self.workers = Workers(replicas)
        self._add = backend.Compiled(lambda total, part: total + part, mode)
        self._add_lists = backend.Compiled(lambda *lists: list(map(operator.add, *lists)), mode)
        self._concatenate = backend.Compiled(_concatenate, mode)
        self._split = functools.cache(
            lambda shapes: backend.Compiled(functools.partial(_split, shapes), mode)
        )
        self._executor = ThreadPoolExecutor(1)

    def put(self, arrays: Any) -> dict[int, Any]:
        """Copy `arrays` to each local replica."""
        copies = self.replicas.map(lambda replica: self.replicas.put(arrays, replica))
        return dict(zip(self.replicas.local, copies, strict=True))

    def sum(
        self,
        shards: Shards,
        function: ChunkFunction,
        length: int,
        dtype: str,
        padded: bool = False,
        paired: bool = False,
    ) -> Tensor:
        """Sum `function`'s vectors over all chunks, with one cross-replica reduction.

        Args:
            paired: On one CPU, work on two chunks at a time. The operations on a small chunk are
                too small to be shared between cores. The sum is the same, bit for bit.
        """

        def sum_parts(replica: int, parts: Iterator[Tensor]) -> Tensor:
            first = next(parts, None)
            if first is None:
                return self.replicas.put(np.zeros(length, dtype), replica)
            return functools.reduce(self._add, parts, first)

        failure = None
        try:
            totals = self._run(
                functools.partial(shards.iterate_chunks, padded=padded), function, sum_parts, paired
            )
        except Exception as error:
            if self.workers.count == 1:
                raise
            # The other workers block on this sum. An all-NaN result makes them exchange errors.
            failure, totals = error, list(self.put(np.full(length, np.nan, dtype)).values())
        total = self.replicas.sum(totals)
        if self.workers.count > 1 and np.isnan(backend.to_numpy(total)).all():
            self.workers.raise_together(failure)
        return total

    def sum_lists(
        self,
        shards: Shards,
        function: ChunkFunction,
        shapes: list[tuple[int, ...]],
        dtype: str,
        paired: bool,
    ) -> list[Tensor]:
        """Like `sum`, for lists of tensors of `shapes`. A single replica skips concatenation."""
        if self.replicas.count == 1:
            return self._run(
                shards.iterate_chunks,
                function,
                lambda _, parts: functools.reduce(self._add_lists, parts),
                paired,
            )[0]
        length = sum(map(math.prod, shapes))
        total = self.sum(shards, lambda *args: self._concatenate(function(*args)), length, dtype)
        with self.replicas.use_first_device():
            return self._split(tuple(shapes))(total)

    def map_chunks(
        self, shards: Shards, function: ChunkFunction, paired: bool = False
    ) -> list[Any]:
        """Return `function`'s results in chunk order. Every process computes all of them.

        `paired` is as for `sum`.
        """
        chunks = functools.partial(shards.iterate_chunks, replica_count=len(self.replicas.local))
        results = self._run(chunks, function, lambda _, parts: list(parts), paired)
        return [results[k % len(results)][k // len(results)] for k in range(len(shards))]

    def _run(
        self,
        chunks: Callable[[int], Iterator[tuple[ChunkIndex, Any]]],
        function: ChunkFunction,
        collect: Callable[..., Any],
        paired: bool = False,
    ) -> list[Any]:
        cancelled, replicas = threading.Event(), self.replicas
        paired &= replicas.count == 1 and replicas.profile.pairs_chunks and self.mode != "eager"

        def generate_results(replica: int) -> Iterator[Any]:
            for result in (
                self._run_in_pairs(function, chunks(replica))
                if paired
                else itertools.starmap(function, chunks(replica))
            ):
                if cancelled.is_set():
                    return
                yield result

        try:
            return self.replicas.map(lambda replica: collect(replica, generate_results(replica)))
        finally:
            cancelled.set()  # After Ctrl-C or an error, the other replicas stop too.

    def _run_in_pairs(
        self, function: ChunkFunction, chunks: Iterator[tuple[ChunkIndex, Any]]
    ) -> Iterator[Tensor]:
        def run_on_device(index: ChunkIndex, chunk: Any) -> Tensor:
            return self.replicas.map(lambda _: function(index, chunk))[0]

        for first in chunks:
            futures = [
                self._executor.submit(run_on_device, *c) for c in itertools.islice(chunks, 1)
            ]
            yield function(*first)
            yield from (future.result() for future in futures)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return ops.concatenate([ops.reshape(tensor, (-1,)) for tensor in tensors])


def _split(shapes: tuple[tuple[int, ...], ...], vector: Tensor) -> list[Tensor]:
    stops = list(itertools.accumulate(map(math.prod, shapes)))
    return list(map(ops.reshape, ops.split(vector, stops[:-1]), shapes))
