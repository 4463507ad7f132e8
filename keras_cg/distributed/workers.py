"""Collective operations between a cluster's processes, which keep their control flow identical.

Every worker must make the same calls in the same order. In one process they are local.
"""

import hashlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_cg.backend import backend

Arrays = Mapping[str, Any]


class Workers:
    """The processes that drive `replicas`. The chief is the one with replica 0."""

    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas
        self.count = replicas.count // len(replicas.local)
        self.index = replicas.local[0] // len(replicas.local)
        self.is_chief = self.index == 0

    def all_gather(self, value: int) -> list[int]:
        """Return every worker's `value`."""
        local = np.zeros(self.count, "int64")
        local[self.index] = value
        return self._sum(local).tolist()

    def wait_for_all(self) -> None:
        """Block until every worker reaches this barrier."""
        self.all_gather(0)

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(bool(flag)))

    def are_equal(self, arrays: Arrays) -> bool:
        """Whether all workers have bitwise identical `arrays`."""
        if self.count == 1:
            return True
        digest = hashlib.sha256()
        for name in sorted(arrays):
            array = np.asarray(arrays[name])
            digest.update(f"{name}{array.shape}".encode())
            digest.update(
                repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )
        return len(set(self.all_gather(int.from_bytes(digest.digest()[:7])))) == 1

    def all_gather_arrays(self, arrays: Arrays) -> list[dict[str, np.ndarray]]:
        """Return every worker's `arrays`. Their names and shapes may differ."""
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **arrays)
        local = np.frombuffer(file.getvalue(), "uint8")
        ends = np.cumsum([0, *self.all_gather(local.size)])
        buffer = np.zeros(ends[-1] + -ends[-1] % 8, "uint8")
        buffer[ends[self.index] : ends[self.index + 1]] = local
        parts = np.split(self._sum(buffer.view("int64")).view("uint8"), ends[1:])[:-1]
        return [dict(np.load(io.BytesIO(part.tobytes()))) for part in parts]

    def broadcast(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return self.all_gather_arrays(arrays if self.is_chief else {})[0]

    def broadcast_variables(
        self, variables: list[Any], arrays: Arrays | None = None
    ) -> dict[str, np.ndarray] | None:
        """If any worker's values or `arrays` differ, assign the chief's and return its `arrays`."""
        if self.count == 1:
            return None
        values = {str(index): variable.numpy() for index, variable in enumerate(variables)}
        if self.are_equal(local := {**values, **(arrays or {})}):
            return None
        received = self.broadcast(local)
        for variable, (name, value) in zip(variables, values.items(), strict=True):
            variable.assign(received.pop(name).view(value.dtype))
        return received

    def raise_together(self, error: Exception | None) -> None:
        """Raise on every worker, if any of them has an `error`."""
        messages = self.all_gather_arrays(
            {"error": f"{type(error).__name__}: {error}"} if error else {}
        )
        if error:
            raise error
        for index, message in enumerate(messages):
            if message:
                raise RuntimeError(f"Worker {index} failed with {message['error']}")

    def _sum(self, local: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return local
        replicas = self._replicas
        parts = replicas.map(lambda r: replicas.put(local * (r == replicas.local[0]), r))
        return backend.to_numpy(replicas.sum(parts))
