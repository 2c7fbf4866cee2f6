"""The other ways to keep last seen. Each takes the workload's batches of (ids, timestamps)."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_ABSL = ["-DABSL", "-labsl_hash", "-labsl_raw_hash_set", "-labsl_city", "-labsl_low_level_hash"]


@functools.cache
def _library(absl):
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder) / "maps.so", Path(__file__).with_name("maps.cc")
        flags = ["-std=c++17", "-O3", "-march=native", "-DNDEBUG", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, source, "-o", built, *(_ABSL if absl else [])], check=True)
        library = ctypes.CDLL(str(built))
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.create.argtypes, library.create.restype, library.destroy.argtypes = [number], pointer, [pointer]
    library.observe.argtypes = [pointer, pointer, pointer, number]
    library.stale.argtypes, library.stale.restype = [pointer, number, pointer, ctypes.c_bool], number
    return library


class CppMaps:
    """`std::unordered_map`, or `absl::flat_hash_map`, in this process on one thread."""

    def __init__(self, workload, absl=False):
        self._library, self._found = _library(absl), np.empty(workload.size, np.int64)
        self._tables = self._library.create(workload.tables)

    def ingest(self, batches):
        for ids, times in batches:
            self._library.observe(self._tables, ids.ctypes.data, times.ctypes.data, ids.shape[1])

    def stale(self, cutoff, erase=False):
        return self._found[: self._library.stale(self._tables, cutoff, self._found.ctypes.data, erase)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._library.destroy(self._tables)


class SortedSets:
    """A Redis sorted set per table: each batch is deduplicated, and sent as one pipeline of `ZADD GT`."""

    def __init__(self, client):
        self._client = client

    def ingest(self, batches):
        for ids, times in batches:
            pipeline = self._client.pipeline(transaction=False)
            for table, (values, moments) in enumerate(zip(ids, times, strict=True)):
                order = np.lexsort((moments, values))
                newest = order[np.append(np.diff(values[order]) != 0, True)]
                pairs = np.stack([moments[newest], values[newest]], axis=1).ravel().tolist()
                pipeline.execute_command("ZADD", f"table{table}", "GT", *pairs)
            pipeline.execute()
