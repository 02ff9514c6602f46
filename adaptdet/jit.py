"""Numba compilation, with a writable cache even if the package and the home directory are read-only."""

import os
from pathlib import Path
from typing import Any

import numba

from adaptdet_runtime.files import get_cache_directory

_PACKAGE_CACHE = Path(__file__).with_name("__pycache__")

if not numba.config.CACHE_DIR and not (_PACKAGE_CACHE.is_dir() and os.access(_PACKAGE_CACHE, os.W_OK)):  # type: ignore[attr-defined]
    os.environ["NUMBA_CACHE_DIR"] = str(get_cache_directory() / "numba")
    numba.config.reload_config()


def compile_kernel(**options: Any) -> Any:
    """Return a decorator that compiles a function to cached machine code that releases the GIL."""
    return numba.njit(cache=True, nogil=True, **options)
