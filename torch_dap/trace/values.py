"""Kept values: one tensor in one safetensors file."""

import ctypes
import json
import struct
from pathlib import Path

import torch
from torch import Tensor

from .errors import TraceError

_NAME = "value"
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_value(path: Path, values: Tensor) -> None:
    """`values` is plain and has memory. Written by hand, as the debuggee may lack safetensors and NumPy."""
    host = values.cpu().resolve_conj().resolve_neg().contiguous()
    if host.is_complex():
        host = torch.view_as_real(host)
    entry = {"dtype": _DTYPES[host.dtype], "shape": list(host.shape), "data_offsets": [0, host.nbytes]}
    header = json.dumps({_NAME: entry}).encode()
    header += b" " * (-len(header) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            if host.nbytes:
                file.write((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))
    except OSError:
        path.unlink(missing_ok=True)
        raise


def read_value(path: Path, is_complex: bool) -> Tensor:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise TraceError("reading kept values needs the safetensors package: pip install safetensors") from error
    try:
        with safe_open(path, framework="pt") as file:
            # The copy outlives the file, which a run that is still recording may drop.
            value: Tensor = file.get_tensor(_NAME).clone()
        return torch.view_as_complex(value) if is_complex else value
    except (SafetensorError, OSError, RuntimeError) as error:
        raise TraceError(f"{path} is damaged: {error}") from error
