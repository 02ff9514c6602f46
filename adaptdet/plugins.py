"""Import the classes and functions that a config names. Never pass a path that was read from a model file."""

import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from adaptdet_runtime.errors import InputError

LIBRARY_PREFIXES = ("adaptdet.", "torch.", "torchvision.", "transformers.")


def import_function(path: str) -> Callable[..., Any]:
    """Import the function at a path such as `my_module.find_people`.

    Raises:
        InputError: if `path` cannot be imported or is not callable.
    """
    function = _import_object(path)
    if not callable(function):
        raise InputError(f"{path} is not a function.")
    return function


def import_class(path: str, base: type) -> Any:
    """Import the class at a path such as `my_module.MyMethod`.

    Raises:
        InputError: if `path` cannot be imported or is not a concrete subclass of `base`.
    """
    subclass = _import_object(path)
    if not (isinstance(subclass, type) and issubclass(subclass, base)):
        raise InputError(f"{path} is not a subclass of {base.__module__}.{base.__name__}.")
    if inspect.isabstract(subclass):
        raise InputError(f"{path} must define {', '.join(sorted(subclass.__abstractmethods__))}.")  # type: ignore[attr-defined]
    return subclass


def hash_external_code(instances: Iterable[object]) -> str | None:
    """Hash the user's source files that define the classes of `instances`, so that an edit invalidates results.

    Returns:
        A SHA-256 digest, or None if every class comes from one of `LIBRARY_PREFIXES`.
    """
    classes = {type(instance) for instance in instances if not type(instance).__module__.startswith(LIBRARY_PREFIXES)}
    sources = sorted(Path(inspect.getfile(user_class)).read_bytes() for user_class in classes)
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else None


def _import_object(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{path} cannot be imported: {error}. Install its module, or add it to PYTHONPATH.") from None
