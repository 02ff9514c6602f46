"""A thread-safe list of subscribers, none of which can stop the thread that calls them."""

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)


class Callbacks:
    """It is false while it is empty, so a caller can skip building the arguments."""

    def __init__(self) -> None:
        self._callbacks: dict[object, Callable[..., object]] = {}

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def add(self, callback: Callable[..., object]) -> Callable[[], object]:
        """Subscribe `callback`, and return a function that unsubscribes it."""
        key = object()
        self._callbacks[key] = callback
        return lambda: self._callbacks.pop(key, None)

    def call(self, *arguments: Any) -> None:
        """Call each subscriber, and log what it raises."""
        for callback in self._callbacks.copy().values():
            try:
                callback(*arguments)
            except Exception as error:
                logger.exception("The subscriber %s failed: %r", getattr(callback, "__qualname__", "?"), error)
