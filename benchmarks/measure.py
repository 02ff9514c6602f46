"""Clocks, memory and tables. It imports nothing heavy, so that a peer's process holds only the peer."""

import multiprocessing
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

HAS_AFFINITY = hasattr(os, "sched_getaffinity")
CORES = sorted(os.sched_getaffinity(0)) if HAS_AFFINITY else list(range(os.cpu_count() or 1))
ADAPTDET = (sys.executable, "-c", "from adaptdet.cli import main; main()")
HYDRA = (sys.executable, "-m", "adaptdet.run")


@dataclass(frozen=True)
class Options:
    quick: bool
    work: Path
    models: dict[str, Path]
    seeds: int = 3
    splits: tuple[str, ...] = ()


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # The whole process's peak


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, cores: {len(CORES)}, Python {platform.python_version()}"


def measure_min_time(
    work: Callable[[], Any], repeats: int = 3, clock: Callable[[], float] = time.process_time
) -> float:
    """The least of several times, after a first call that loads and compiles."""
    work()
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def get_peak_megabytes(process: int | str = "self") -> float:
    status = Path(f"/proc/{process}/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(peak[1]) * 1024 / 1e6  # Unlike getrusage's, it leaves out the parent's memory.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


@contextmanager
def limit_cores(count: int) -> Iterator[None]:
    """Processes started within get this many cores, or all that there are."""
    cores = CORES[-count:]
    before = os.environ.copy()
    os.environ.update(OMP_NUM_THREADS=str(len(cores)), OPENBLAS_NUM_THREADS=str(len(cores)))
    if HAS_AFFINITY:
        os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        if HAS_AFFINITY:
            os.sched_setaffinity(0, CORES)
        os.environ.clear()
        os.environ.update(before)


def run_isolated(function: Callable[..., Any], *arguments: Any, cores: int = 1) -> Any:
    """The function's result, from a fresh process."""
    with limit_cores(cores), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_command(*command: str | Path, cores: int = 2, environment: dict[str, str] | None = None) -> Cost:
    """Wall time from the start of a command to its end."""
    with limit_cores(cores):
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(_format_cell, row))} |", flush=True)


def format_spread(values: Sequence[float], digits: int = 1) -> str:
    """The mean, with the least and the greatest where they differ."""
    mean, minimum, maximum = (f"{value:.{digits}f}" for value in (statistics.fmean(values), min(values), max(values)))
    return mean if minimum == maximum else f"{mean} ({minimum}–{maximum})"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 3 else 2}f}"
    return "" if value is None else str(value)
