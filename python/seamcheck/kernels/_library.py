"""The C interface of optimized/c, through ctypes."""

import ctypes
import functools
import json
from typing import Any

from ..core.errors import InvalidInput, Unsupported
from ..core.library import call, prefix

_ERRORS = {1: InvalidInput, 2: Unsupported}


class Transfer(ctypes.Structure):
    _fields_ = (("peer", ctypes.c_int64), ("data", ctypes.c_size_t), ("bytes", ctypes.c_size_t))


_Transfers = ctypes.POINTER(Transfer)
Start = ctypes.CFUNCTYPE(ctypes.c_int, _Transfers, ctypes.c_size_t, _Transfers, ctypes.c_size_t)
Wait = ctypes.CFUNCTYPE(ctypes.c_int)


@functools.cache
def library_for(device_type: str) -> ctypes.CDLL:
    if device_type not in ("cpu", "cuda"):
        raise Unsupported(f"there are kernels for cpu and cuda tensors, not for {device_type}")
    call("version")  # This raises if the build is missing, or needs another processor.
    name = "kernels" if device_type == "cpu" else "cuda_backend"
    path = prefix().absolute() / "lib" / f"libseamcheck_{name}.so"
    if device_type == "cuda" and not path.is_file():
        raise Unsupported(
            "this Seamcheck was built without its CUDA kernels. Install it again where nvcc 12.0 "
            "or later is on the PATH, or named by CUDACXX; `pip install -v` says what it found"
        )
    library = ctypes.CDLL(str(path))
    library.seamcheck_kernels_reply.restype = ctypes.c_char_p
    library.seamcheck_kernels_release.restype = None
    return library


def error_of(library: ctypes.CDLL, status: int) -> Exception:
    return _ERRORS.get(status, RuntimeError)(library.seamcheck_kernels_reply().decode())


def reply_of(library: ctypes.CDLL, status: int) -> Any:
    if status != 0:
        raise error_of(library, status)
    return json.loads(library.seamcheck_kernels_reply())
