"""How much memory a worker may use, and giving back what it no longer does."""

import ctypes
import sys
from pathlib import Path

import psutil
import torch

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def default_limit(device: torch.device) -> int:
    """Half of what there is: growth and snapshots briefly need the rest."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1]) // 2
    total = int(psutil.virtual_memory().total)
    container = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    return (total if container == "max" else min(total, int(container))) // 2


def release_memory() -> None:
    """glibc keeps freed batch buffers until it is asked not to."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
