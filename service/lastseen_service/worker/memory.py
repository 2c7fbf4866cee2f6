"""How much memory a worker may use, and giving back what it no longer does."""

import ctypes
import sys
from pathlib import Path

import psutil
import torch

_M_ARENA_MAX = -8
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def default_limit(device: torch.device) -> int:
    """Half of what there is: growth and snapshots briefly need the rest."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1]) // 2
    total = int(psutil.virtual_memory().total)
    container = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    return (total if container == "max" else min(total, int(container))) // 2


def share_one_heap() -> None:
    """Call before starting threads. glibc would give each a heap of its own, whose end `release_memory` cannot trim."""
    _glibc("mallopt", _M_ARENA_MAX, 1)


def release_memory() -> None:
    """glibc keeps freed batch buffers until it is asked not to."""
    _glibc("malloc_trim", 0)


def _glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
