"""Subsets of the examples, split into chunks and assigned to replicas."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_cg.backend.protocol import Tensor
from keras_cg.data.examples import Examples, flatten_arrays
from keras_cg.distributed.passes import ChunkIndex


class Chunk(NamedTuple):
    x: Any
    y: Any
    weight: Any
    index: Tensor  # Combined with the seed to seed the random layers.
    rows: Tensor  # The examples' row indices.
    mask: Tensor | None = None  # False for padding rows.


class Subset:
    """Selected rows of the examples. Chunk k belongs to replica k % `replicas.count`."""

    def __init__(
        self, examples: Examples, rows: np.ndarray, chunk_size: int, replicas: Any
    ) -> None:
        self.examples, self.rows, self.size = examples, rows, len(rows)
        self.is_whole = self.size == examples.size
        self.chunk_rows = list(examples.split_rows(rows, chunk_size))
        first_lengths: dict[int, int] = {}  # A block's first chunk is its longest.
        self._padded_lengths = [
            first_lengths.setdefault(examples.get_block_index(group[0]), len(group))
            for group in self.chunk_rows
        ]
        self.has_short_chunk = sum(self._padded_lengths) > self.size
        self._replicas = replicas
        self._is_gathered = _should_gather(examples, rows, replicas)
        self._cache: dict[tuple[int, int], Chunk] = {}  # By chunk position and length.
        self._remaining_bytes = dict.fromkeys(
            replicas.local,
            replicas.profile.get_data_bytes(len(replicas.local)) // len(replicas.local),
        )

    def __len__(self) -> int:
        return len(self.chunk_rows)

    def select_chunk(self, position: int) -> "Subset":
        """Return one chunk as a subset, padded like the others to reuse their compiled pass."""
        rows = self.chunk_rows[position]
        subset = Subset(self.examples, rows, len(rows), self._replicas)
        subset.has_short_chunk = self.has_short_chunk
        return subset

    def iterate_chunks(
        self, replica: int, padded: bool = False, replica_count: int | None = None
    ) -> Iterator[tuple[ChunkIndex, Chunk]]:
        """Yield the chunks of `replica` out of `replica_count`. `padded` chunks have masks."""
        replica_count = replica_count or self._replicas.count
        keys = [
            (position, self._padded_lengths[position] if padded else len(self.chunk_rows[position]))
            for position in range(replica % replica_count, len(self.chunk_rows), replica_count)
        ]
        missing = dict.fromkeys(key for key in keys if key not in self._cache)
        reads = prefetch(self._read, list(missing))
        for key in keys:
            chunk = self._load(key, next(reads), replica) if key in missing else self._cache[key]
            yield ChunkIndex(replica, key[0]), chunk if padded else chunk._replace(mask=None)

    def _read(self, key: tuple[int, int]) -> Chunk:
        position, length = key
        rows = np.resize(self.chunk_rows[position], length)
        mask = np.arange(length) < len(self.chunk_rows[position]) if self.has_short_chunk else None
        x, y, weight = (None, None, None) if self._is_gathered else self.examples.read(rows)
        return Chunk(x, y, weight, np.int32(position), rows.astype("int32"), mask)

    def _load(self, key: tuple[int, int], arrays: Chunk, replica: int) -> Chunk:
        chunk = self._replicas.put(arrays, replica)
        if self._is_gathered:
            resident = self.examples.get_resident_arrays(self._replicas, replica)
            x, y, weight = keras.tree.map_structure(
                lambda array: ops.take(array, chunk.rows, axis=0), resident, none_is_leaf=False
            )
            chunk = chunk._replace(x=x, y=y, weight=weight)
            self._remaining_bytes[replica] -= self.examples.row_bytes * len(arrays.rows)
        self._remaining_bytes[replica] -= sum(array.nbytes for array in flatten_arrays(arrays))
        if self._remaining_bytes[replica] >= 0:
            self._cache[key] = chunk
        return chunk


def _should_gather(examples: Examples, rows: np.ndarray, replicas: Any) -> bool:
    """Whether to gather the rows from a resident copy of the data, and upload only their indices.

    Rows in random order are resampled at each step, whereas consecutive ones are uploaded once.
    """
    profile = replicas.profile
    if profile.uses_host_blas or len(examples.blocks) > 1 or (np.diff(rows) == 1).all():
        return False
    return 2 * examples.size * examples.row_bytes <= profile.get_data_bytes()


def prefetch[T](read: Callable[[Any], T], keys: list[Any]) -> Iterator[T]:
    """Yield `read(key)` for each key, reading the next chunk in a background thread."""
    with ThreadPoolExecutor(1) as reader:
        chunk = read(keys[0])
        for key in keys[1:]:
            future = reader.submit(read, key)
            yield chunk
            chunk = future.result()
    yield chunk
