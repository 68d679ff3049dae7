"""The compiled part: a library for ctypes, and the `seamcheck` program."""

import ctypes
import functools
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import STORAGE, Array, dtype_of, from_storage, to_storage
from .errors import InvalidInput


def prefix() -> Path:
    """The folder with bin/ and lib/: the package's own, unless SEAMCHECK_PREFIX names a build."""
    return Path(os.environ.get("SEAMCHECK_PREFIX") or Path(__file__).parents[1] / "_native")


def _own_file(relative: str) -> str:
    path = prefix() / relative
    if not path.is_file():
        raise InvalidInput(
            f"{path} is missing; install the package with pip, or set SEAMCHECK_PREFIX to a build"
        )
    return os.path.abspath(path)


def program() -> str:
    return _own_file("bin/seamcheck")


@functools.cache
def _library() -> ctypes.CDLL:
    ask = ctypes.CDLL(_own_file("lib/libseamcheck_processor.so")).seamcheck_processor_error
    ask.restype = ctypes.c_char_p
    if error := ask():  # Loading the library would then end the interpreter.
        raise InvalidInput(error.decode())
    library = ctypes.CDLL(_own_file("lib/libseamcheck_python.so"))
    library.seamcheck_call.argtypes = [ctypes.c_char_p]
    library.seamcheck_call.restype = ctypes.c_void_p
    library.seamcheck_reply_text.argtypes = [ctypes.c_void_p]
    library.seamcheck_reply_text.restype = ctypes.c_char_p
    library.seamcheck_reply_release.argtypes = [ctypes.c_void_p]
    library.seamcheck_reply_release.restype = None
    return library


def _copy_if_array(item: dict[str, Any]) -> Any:
    if item.keys() != {"dtype", "shape", "address"} or not isinstance(item["address"], int):
        return item
    storage = STORAGE[item["dtype"]]
    size = math.prod(item["shape"]) * storage.itemsize
    memory = memoryview((ctypes.c_byte * size).from_address(item["address"]) if size else b"")
    return from_storage(np.frombuffer(memory, storage).reshape(item["shape"]), item["dtype"])


def call(command: str, **arguments: Any) -> Any:
    """Calls python/bridge. NumPy arrays may stand anywhere in the arguments and the result."""
    lent: list[Array] = []

    def lend(array: Array) -> dict[str, Any]:
        dtype = dtype_of(array)
        is_ready = array.dtype == STORAGE[dtype] and array.flags.c_contiguous
        lent.append(array if is_ready else to_storage(array, dtype))
        return {"dtype": dtype, "shape": array.shape, "address": lent[-1].ctypes.data}

    library = _library()
    request = json.dumps({"command": command, **arguments}, default=lend, ensure_ascii=False)
    try:
        handle = library.seamcheck_call(request.encode())
    except UnicodeEncodeError as error:
        text = request[: error.end].rpartition('"')[2]
        raise InvalidInput(f"the text that starts with {text!r} is not UTF-8") from None
    if not handle:
        raise MemoryError
    try:
        reply = json.loads(library.seamcheck_reply_text(handle), object_hook=_copy_if_array)
    finally:
        library.seamcheck_reply_release(handle)
    if "invalid" in reply:
        raise InvalidInput(reply["invalid"])
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["result"]


def dtype_named(dtype: Any) -> str:
    """Our name for a type, given as text or as the type of any framework."""
    return call("dtype", text=getattr(dtype, "__name__", str(dtype)))


def require_known(what: str, word: str, known: Iterable[str]) -> str:
    choices = list(known)
    if word not in choices:
        hint = call("suggest", word=str(word), known=choices)
        raise InvalidInput(f"unknown {what} {word!r}. {hint}")
    return word
