"""The Triton index on CPU tensors, through Triton's interpreter: the real kernels, slowly, for tests.

Triton reads TRITON_INTERPRET once, as each function is defined, its own `tl.sum` included. That would make the
choice depend on import order and rule out compiling in the same process. So this module interprets launch by launch.
"""

import functools
import threading
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, _patch_lang

from lastseen_core.index.gpu import TritonIndex

_one_at_a_time = threading.Lock()  # the interpreter patches `tl` for the whole process while it runs


class InterpretedIndex(TritonIndex):
    lanes = 512  # a block costs the interpreter about the same whatever its size

    def _run(self, kernel: Any, blocks: int, *arguments: Tensor | int) -> None:
        typed = [_int64(argument) if isinstance(argument, int) else argument for argument in arguments]
        with _one_at_a_time, mock.patch.object(triton.JITFunction, "__call__", _call):
            library = _patch_lang(tl.sum.fn)
            try:
                _interpreted(kernel.fn)[(blocks,)](*typed, LANES=self.lanes)
            finally:
                library.restore()


def _int64(value: int) -> Any:
    """The compiler takes an integer's type from the kernel's annotation, but the interpreter from its value."""
    return tl.tensor(TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)


_interpreted = functools.cache(InterpretedFunction)


def _call(function: Any, *arguments: Any, **options: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*arguments, **options)
