"""Making room for a rerun, which comes while the real graph or the real gradients are alive."""

import ctypes
import shutil
import sys
import tempfile
import weakref
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from ....tensors.torch_internals import base_of, version_of
from ...context import Context

#: Small storages stay, so that few files are open.
_MOST_FILES, _LEAST_BYTES = 64, 1 << 18
_SHARE_OF_DISK = 0.25
#: For a model of fewer bytes no room is made.
LEAST_FOR_ROOM = 4 << 20


def release_free_memory() -> None:
    """glibc keeps what a step has freed, in pieces that a rerun's tensors do not fit."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _Spilled:
    """A storage in a file that has no name, and so cannot be left behind."""

    def __init__(self, tensor: Tensor) -> None:
        self.version, self.dtype = version_of(tensor), tensor.dtype
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the graph)
        weakref.finalize(self, self._file.close)
        torch.save(tensor.detach(), self._file)
        self._file.flush()

    def load(self) -> Tensor:
        self._file.seek(0)
        return torch.load(self._file, weights_only=True)  # type: ignore[no-any-return]


class Spilling:
    """Hooks on saved tensors. The earliest, which backward needs last, wait on disk."""

    def __init__(self, context: Context, size: int) -> None:
        self._context = context
        self._left, self._least = size, max(_LEAST_BYTES, size // _MOST_FILES)
        self._room = shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_DISK
        self._spilled: weakref.WeakKeyDictionary[UntypedStorage, _Spilled] = weakref.WeakKeyDictionary()
        self._files = 0

    def pack(self, tensor: Tensor) -> Any:
        with self._context.shield():
            if self._may_spill(tensor) and (spilled := self._spill(tensor)):
                return spilled, tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach()

    def unpack(self, packed: Any) -> Any:
        if type(packed) is not tuple:
            return packed
        with self._context.session.muting:
            return packed[0].load().as_strided(*packed[1:])

    def _may_spill(self, tensor: Tensor) -> bool:
        """What has no node is the program's, and stays in memory anyway. A mark would not come back with a copy."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
            return False
        return base_of(tensor).grad_fn is not None and not self._context.is_marked(tensor)

    def _spill(self, tensor: Tensor) -> _Spilled | None:
        storage = tensor.untyped_storage()
        known = self._spilled.get(storage)
        if known and (known.version, known.dtype) == (version_of(tensor), tensor.dtype):
            return known
        if self._left <= 0 or not self._least <= storage.nbytes() <= self._room or self._files >= _MOST_FILES:
            return None
        self._left -= storage.nbytes()
        self._room -= storage.nbytes()
        self._files += 1
        try:
            self._spilled[storage] = spilled = _Spilled(tensor)
        except (OSError, RuntimeError):  # The disk is full, or too many files are open. The rest stays in memory.
            self._left = 0
            return None
        return spilled
