"""Side-by-side timing and Markdown tables."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

MAX_SECONDS = 3600
MAX_MEGABYTES = 8000


class ProcessResult(NamedTuple):
    seconds: float
    megabytes: float  # Peak memory, with workers and without memory-mapped files.
    output: str

    @property
    def json(self):
        return json.loads(self.output)


def get_private_megabytes(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total / 1e6


def run_process(*arguments, python=sys.executable, exit_code=0):
    """Run Python with `arguments`, with a memory limit and a timeout."""
    start, peak_megabytes = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        child = psutil.Popen([python, *map(str, arguments)], stdout=output)
        while child.poll() is None:
            processes = [child, *child.children(recursive=True)]
            peak_megabytes = max(peak_megabytes, get_private_megabytes(processes))
            if peak_megabytes > MAX_MEGABYTES or time.perf_counter() - start > MAX_SECONDS:
                for process in processes:
                    process.kill()
                raise RuntimeError(f"{arguments} exceeded a limit, at {peak_megabytes:.0f} MB.")
            with suppress(psutil.TimeoutExpired):
                child.wait(0.2)
        if child.returncode != exit_code:
            raise subprocess.CalledProcessError(child.returncode, child.args)
        output.seek(0)
        return ProcessResult(time.perf_counter() - start, peak_megabytes, output.read())


def run_command(*arguments, exit_code=0):
    return run_process("-m", "keras_ensemblekit", *arguments, exit_code=exit_code)


def measure_median_seconds(candidates, rounds=5, seconds=0.12):
    """Return each function's time per call. Rounds alternate, so drift affects all equally."""
    times = {name: [] for name in candidates}
    for function in candidates.values():
        function()
    for _ in range(rounds):
        for name, function in candidates.items():
            if sum(times[name]) > 1.5:  # Slow enough that noise does not matter.
                continue
            start, call_count = time.perf_counter(), 0
            while not call_count or time.perf_counter() - start < seconds:
                function()
                call_count += 1
            times[name].append((time.perf_counter() - start) / call_count)
    return {name: statistics.median(values) for name, values in times.items()}


def time_call(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
