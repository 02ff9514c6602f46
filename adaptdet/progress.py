"""Progress bars, and the time that each stage of a run takes."""

import logging
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

Item = TypeVar("Item")

LOG_SECONDS = 10.0  # The minimum interval between progress lines in a log

logger = logging.getLogger(__name__)
_last_log_time = time.monotonic() - LOG_SECONDS / 2
console = Console(stderr=True, markup=False, highlight=False)
_stage_seconds: ContextVar[dict[str, float] | None] = ContextVar("seconds", default=None)
_current_stage: ContextVar[str | None] = ContextVar("open_stage", default=None)


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` under a transient progress bar. `total` defaults to their length, if they have one."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    is_hidden = not (find_spec("ipywidgets") if console.is_jupyter else console.is_terminal)
    with bars.Progress(*columns, console=console, transient=True, disable=is_hidden) as bar:
        task = bar.add_task(description, total=total)
        for done_count, item in enumerate(items):
            if is_hidden and not console.is_jupyter:
                _log_progress(description, done_count, total)
            yield item
            bar.advance(task)


def _log_progress(description: str, done_count: int, total: int | None) -> None:
    """Log the progress at most once in LOG_SECONDS, for output that cannot show a bar."""
    global _last_log_time
    if time.monotonic() - _last_log_time >= LOG_SECONDS:
        _last_log_time = time.monotonic()
        logger.info("%s: %s%s", description, f"{done_count:,}", f" of {total:,}" if total else "")


@contextmanager
def collect_timings() -> Iterator[dict[str, float]]:
    """Provide a dictionary that receives the seconds of each `time_stage` inside the block."""
    seconds: dict[str, float] = {}
    token = _stage_seconds.set(seconds)
    try:
        yield seconds
    finally:
        _stage_seconds.reset(token)


@contextmanager
def time_stage(name: str) -> Iterator[None]:
    """Add the block's duration to the stage `name`, excluding nested stages, so that the stages sum to the total."""
    seconds = _stage_seconds.get()
    outer_stage = _current_stage.get()
    token = _current_stage.set(name)
    start = time.perf_counter()
    try:
        yield
    finally:
        _current_stage.reset(token)
        if seconds is not None:
            elapsed = time.perf_counter() - start
            seconds[name] = seconds.get(name, 0.0) + elapsed
            if outer_stage is not None:
                seconds[outer_stage] = seconds.get(outer_stage, 0.0) - elapsed
