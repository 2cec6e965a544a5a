"""Runs natgrad's binaries, times functions and prints Markdown tables. It imports only the standard library."""

import argparse
import itertools
import json
import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")
Measurement = tuple[float, Any]
"""The elapsed seconds and the return value of a call."""

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "natgrad"
CPU_INFO = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
HAS_AVX512 = "avx512f" in CPU_INFO
SMOKE_VARIABLE = "NATGRAD_BENCHMARK_SMOKE"
SKIPPED_PREFIX = "Skipped "


class UnavailableError(Exception):
    """A benchmark needs a data set or a device that this machine lacks."""


@dataclass(frozen=True)
class Budget:
    """A run's length. If `seconds` is set, it ends the run, and `step_count` only estimates the first step's length."""

    step_count: int
    seconds: float | None = None

    def iterate_steps(self) -> Iterator[tuple[float, float]]:
        """Yields the fractions of the budget at which each step starts and is expected to end."""
        start_time = time.perf_counter()
        yield 0, 1 / self.step_count
        for index in itertools.count(1):
            if self.seconds is None:
                start, end = index / self.step_count, (index + 1) / self.step_count
            else:
                start = (time.perf_counter() - start_time) / self.seconds
                end = start + start / index
            if end > 1:
                return
            yield start, end


def describe_machine() -> str:
    name = re.search(r"model name\s*: (.*)", CPU_INFO)
    avx512 = "with AVX-512" if HAS_AVX512 else "without AVX-512"
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores, {avx512}"


def select_budget(full: T, smoke: T) -> T:
    """Returns `smoke` under `run.py --smoke`, and `full` otherwise."""
    return smoke if os.environ.get(SMOKE_VARIABLE) == "1" else full


def scale_time_budget(seconds: float) -> float:
    """The baselines were tuned on a CPU with AVX-512, and need about three times as long without it."""
    return select_budget(seconds * (1 if HAS_AVX512 else 3), 0.1)


def create_parser(description: str | None, cases: Collection[str] = ()) -> argparse.ArgumentParser:
    """A benchmark's parser. With `cases`, its `only` argument lists the selected ones, by default all."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if cases:
        parser.add_argument("--only", nargs="+", choices=cases, default=list(cases), help="run only these cases")
    return parser


@contextmanager
def skip_if_unavailable(case: str) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        print(f"{SKIPPED_PREFIX}{case}: {error}", flush=True)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def run_process(*command: object, stdin: str = "", directory: Path | None = None) -> str:
    """Returns the standard output. Exits with the standard error if the process fails."""
    process = subprocess.run(list(map(str, command)), input=stdin, cwd=directory, capture_output=True, text=True)
    if process.returncode != 0:
        raise SystemExit(f"{command[0]} exited with status {process.returncode}: {process.stderr}")
    return process.stdout


def run_natgrad(*arguments: object) -> Any:
    """The JSON result of a natgrad command."""
    return json.loads(run_process(BINARY, *arguments, "--json"))


def run_rust_benchmark(name: str, *arguments: object, stdin: str = "") -> Any:
    """The JSON result of a binary of benchmarks/src/."""
    return json.loads(run_process(BINARY.with_name(name), *arguments, stdin=stdin))


def measure_peak_memory(*arguments: object) -> tuple[float, str]:
    """The peak resident megabytes of a natgrad command, and its output.

    GNU time measures it, because a direct child would inherit the peak of this process.
    """
    with create_temporary_directory() as directory:
        output = run_process("time", "-f", "%M", "-o", directory / "peak", BINARY, *arguments)
        return int((directory / "peak").read_text()) / 1000, output


def measure_time(function: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_median_time(function: Callable[[], object]) -> float:
    return median(measure_time(function)[0] for _ in range(select_budget(3, 1)))


def wait_for_idle_threads() -> None:
    """The threads of BLAS and PyTorch spin after their last task, and would compete with the next measurement."""
    time.sleep(0.3)


def measure_interleaved(*candidates: Callable[[], Measurement], round_count: int = 3) -> list[Measurement]:
    """Each candidate's median seconds and last result. Interleaving distributes timing noise over all of them."""
    histories: list[list[Measurement]] = [[] for _ in candidates]
    for _ in range(select_budget(round_count, 1)):
        for history, candidate in zip(histories, candidates, strict=True):
            wait_for_idle_threads()
            history.append(candidate())
    return [(median(seconds for seconds, _ in history), history[-1][1]) for history in histories]


def format_range(values: Sequence[float], format_spec: str) -> str:
    return f"{min(values):{format_spec}} to {max(values):{format_spec}}"


def format_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_header(names: Sequence[str]) -> str:
    return f"{format_row(names)}\n|{'---|' * len(names)}"


def print_row(cells: Iterable[object]) -> None:
    print(format_row(cells), flush=True)


def print_header(*names: str) -> None:
    print(format_header(names), flush=True)
