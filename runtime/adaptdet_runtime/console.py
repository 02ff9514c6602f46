"""Error reporting for the commands: one line that names the cause, and a non-zero exit status."""

import argparse
import errno
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from adaptdet_runtime.errors import NOT_AN_ADDRESS, InputError, looks_like_address, redact_addresses


class Parser(argparse.ArgumentParser):
    """An argument parser whose error messages hold no address."""

    def error(self, message: str) -> NoReturn:
        """Stop with a usage message that repeats no address."""
        super().error(redact_addresses(message))


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"adaptdet: {redact_addresses(record.getMessage())}"


@contextmanager
def report_errors() -> Iterator[None]:
    """Print the packages' log messages, and exit with one line and status 2 on `InputError` or `OSError`."""
    loggers = [logging.getLogger(name) for name in ("adaptdet", "adaptdet_runtime")]
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter())
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        with _interrupt_on_sigterm():
            yield
    except (InputError, OSError) as error:
        _exit_with_error(format_error(error))
    except KeyboardInterrupt:
        _exit_with_error("interrupted. The same command picks up from here.", 130)
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def format_error(error: InputError | OSError) -> str:
    """Return the error's message with no address in it."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Make room, and the same command picks up from here."
    return redact_addresses(str(error))


def reject_addresses(words: Iterable[str]) -> None:
    """Exit if an argument is an address, before a parser repeats or saves it: it may hold a password."""
    addresses = (
        word for word in words if looks_like_address(word) and not word.lstrip("+").startswith(("hydra.", "--config"))
    )
    if not all(os.path.exists(address) for address in addresses):  # noqa: PTH110 (Path.exists raises on a long name)
        _exit_with_error(NOT_AN_ADDRESS)


def _exit_with_error(message: str, status: int = 2) -> NoReturn:
    print(f"adaptdet: {message}", file=sys.stderr)
    sys.exit(status)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM. Only the main thread can set a signal handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
