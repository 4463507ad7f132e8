"""An epoch's mini-batches, shuffled anew each time and loaded ahead of their use."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cg.backend import backend
from keras_cg.backend.protocol import Replicas
from keras_cg.data.examples import Examples, flatten_arrays
from keras_cg.data.subset import Chunk, prefetch
from keras_cg.distributed.passes import ChunkIndex

_SEGMENT_SIZES = (4, 64)  # The least and the most base batches in a segment.


def shuffle_into_batches(
    examples: Examples, size: int, random: np.random.Generator
) -> list[np.ndarray]:
    """All rows, in batches of up to `size` that each have one shape.

    If the data have one shape, the last batch is filled up from the first, which spares a
    compilation. With several shapes that would overweight the rare ones.
    """
    rows = random.permutation(examples.size)
    if len(examples.blocks) == 1:
        return list(np.resize(rows, (math.ceil(examples.size / size), size)))
    batches = list(examples.split_rows(rows, size))
    return [batches[i] for i in random.permutation(len(batches))]


class SegmentLoader:
    """Puts stacked batches on the device. Data that fit stay there, and only row indices travel."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._gather = backend.Compiled(_gather_rows, "graph")

    def choose_segment_size(self, examples: Examples, batch_size: int) -> int:
        """A power of two."""
        fitting = self._replicas.profile.chunk_bytes / (batch_size * _count_row_bytes(examples))
        return int(np.clip(2 ** math.floor(math.log2(fitting)), *_SEGMENT_SIZES))

    def iterate_segments(self, examples: Examples, segments: list[np.ndarray]) -> Iterator[Any]:
        """(x, y, sample_weight, rows) for each matrix of rows, with the matrix's leading axes."""
        if examples.size * _count_row_bytes(examples) > self._replicas.profile.get_data_bytes():

            def read(rows: np.ndarray) -> Any:
                return keras.tree.map_structure(
                    lambda array: array.reshape(rows.shape + array.shape[1:]),
                    (*examples.read(rows.ravel()), rows.ravel()),
                    none_is_leaf=False,
                )

            return prefetch(lambda rows: self._put(read(rows)), segments)
        data = examples.get_resident_arrays(self._replicas, self._replicas.local[0])
        return (self._gather(data, self._put(rows)) for rows in segments)

    def _put(self, arrays: Any) -> Any:
        return self._replicas.put(arrays, self._replicas.local[0])


class EpochBatches:
    """One pass over `examples`, in base batches of `batch_size`. A step takes one or more.

    Attributes:
        mean_size: The mean number of rows in a base batch. A step's sums are divided by a multiple
            of it, so that every row has the same weight.
        segment_size: The base batches that are put on the device together.
    """

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        random: np.random.Generator,
        loader: SegmentLoader,
    ) -> None:
        self.examples, self.batch_size, self._loader = examples, batch_size, loader
        self._batches = shuffle_into_batches(examples, batch_size, random)
        self.mean_size = sum(map(len, self._batches)) / len(self)
        self.is_stackable = len(examples.blocks) == 1
        self.segment_size = loader.choose_segment_size(examples, batch_size)
        self._segments: Iterator[Any] | None = None
        self._loaded: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return len(self._batches)

    def get_rows(self, start: int, count: int) -> np.ndarray:
        """`count` base batches. They wrap around, since a short last step would be a noisy one."""
        return np.concatenate([self._batches[i % len(self)] for i in range(start, start + count)])

    def load_segment(self, index: int) -> Any:
        """A segment on the device. `index` must not decrease from one call to the next."""
        if self._segments is None:
            shape = math.ceil(len(self) / self.segment_size), self.segment_size, self.batch_size
            rows = np.resize(np.array(self._batches, "int32"), shape)
            self._segments = self._loader.iterate_segments(self.examples, list(rows))
        for following in range(self._loaded[0] + 1, index + 1):
            self._loaded = following, next(self._segments)
        return self._loaded[1]


class Batch:
    """One step's rows, read from the examples and split into chunks for the replicas.

    Args:
        first_index: The index of its first chunk, which decides what random layers draw.
    """

    def __init__(
        self,
        examples: Examples,
        rows: np.ndarray,
        chunk_size: int,
        first_index: int,
        replicas: Replicas,
    ) -> None:
        self.rows, self._replicas = rows, replicas
        runs = list(examples.split_rows(rows, chunk_size))
        self._count = len(runs)
        self._chunks = {
            number: Chunk(*examples.read(run), np.int32(first_index + number), run.astype("int32"))
            for number, run in enumerate(runs)
            if number % replicas.count in replicas.local
        }

    def __len__(self) -> int:
        return self._count

    def iterate_chunks(
        self, replica: int, padded: bool = False, replica_count: int | None = None
    ) -> Iterator[tuple[ChunkIndex, Any]]:
        for number in range(replica, self._count, self._replicas.count):
            yield ChunkIndex(replica, number), self._replicas.put(self._chunks[number], replica)


def _gather_rows(data: Any, rows: Any) -> Any:
    gathered = keras.tree.map_structure(lambda x: ops.take(x, rows, 0), data, none_is_leaf=False)
    return *gathered, rows


def _count_row_bytes(examples: Examples) -> int:
    return max(1, sum(array.nbytes for array in flatten_arrays(examples.read_first(1))))
