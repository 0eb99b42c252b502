"""Keeps a surge of objects out of Python's arenas, so that its memory can go back to the system.

Python puts small objects in arenas of 1 MiB, and keeps a whole arena for one object that outlives the
rest. glibc gives memory back page by page, but costs a request an eighth more. So it serves only surges.
"""

import ctypes
import platform
import sys

import orjson

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_RAW_DOMAIN, _OBJECT_DOMAIN = 0, 2
# glibc keeps this many freed blocks of each of these sizes for a thread's next use.
_CACHED_BLOCKS, _CACHED_SIZES = 7, range(24, 1033, 16)
# orjson keeps 2,048 keys that it has read, each in a place that its hash picks. So many displace nearly all.
_DISPLACING_KEYS = 8192


class _Functions(ctypes.Structure):
    """Python's `PyMemAllocatorEx`."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")]


_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# How objects are allocated outside a surge and in one. Empty where that is left to Python.
_in_surge: dict[bool, _Functions] = {}
_causes: set[str] = set()


def tune() -> None:
    """For a process that is ours alone. Without this call, surges change nothing."""
    if not _glibc:
        return
    # Left alone, this rises to 32 MiB, and bodies leave holes in the heap. orjson asks for up to sixteen
    # times a text's length, which for a long prompt stays below this, and so needs no fresh pages.
    _glibc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    _glibc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)
    # Each thread would get a heap of its own, with 64 MiB of address space and an end that is not trimmed.
    _glibc.mallopt(_M_ARENA_MAX, 1)
    # pymalloc passes on any block that is not in one of its arenas, and is called only under the GIL.
    # Any other allocator could crash on glibc's blocks.
    if _name_in_use() == b"pymalloc":
        raw, usual = _functions_of(_RAW_DOMAIN), _functions_of(_OBJECT_DOMAIN)
        surging = _Functions(None, raw.malloc, raw.calloc, usual.realloc, usual.free)
        _in_surge.update({False: usual, True: surging})


def set_surge(cause: str, is_on: bool) -> None:
    """A surge lasts while any of its causes does. Any thread may call this."""
    (_causes.add if is_on else _causes.discard)(cause)
    # A context belongs to a wrapper that came after `tune`, such as tracemalloc's, which is left alone.
    if _in_surge and not _functions_of(_OBJECT_DOMAIN).context:
        ctypes.pythonapi.PyMem_SetAllocator(_OBJECT_DOMAIN, ctypes.byref(_in_surge[bool(_causes)]))


def empty_caches() -> None:
    """After a surge they hold small blocks from all over the heap, each of which keeps its page."""
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    for number in range(_DISPLACING_KEYS):
        orjson.loads(b'{"%d":0}' % number)
    if _glibc:
        _glibc.malloc.restype = ctypes.c_void_p
        # The cached blocks come out first. The others go back first, and take their places.
        blocks = [_glibc.malloc(size) for size in _CACHED_SIZES for _ in range(2 * _CACHED_BLOCKS)]
        for block in reversed(blocks):
            _glibc.free(ctypes.c_void_p(block))


def give_back_free_pages() -> None:
    if _glibc:
        _glibc.malloc_trim(0)


def _name_in_use() -> bytes | None:
    """None if the allocator is wrapped, or if this Python does not say."""
    if ask := getattr(ctypes.pythonapi, "_PyMem_GetCurrentAllocatorName", None):
        ask.restype = ctypes.c_char_p
    return ask() if ask else None


def _functions_of(domain: int) -> _Functions:
    functions = _Functions()
    ctypes.pythonapi.PyMem_GetAllocator(domain, ctypes.byref(functions))
    return functions
