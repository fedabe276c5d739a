"""Timing that the benchmarks share."""

import platform
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np


def relative_error(got, want):
    got, want = np.asarray(got, np.float64).ravel(), np.asarray(want, np.float64).ravel()
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def check(what, got, want, tolerance):
    error = relative_error(got, want)
    if not error <= tolerance:
        raise SystemExit(f"{what} differs by {error:.2e}, more than {tolerance:g}, so its time would mean nothing")
    return error


def race(contenders, seconds, rounds=3):
    """Median milliseconds for each function. They take turns, so that a slow spell of the machine hits all."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(0.25)  # until the last contender's threads stop spinning
            function()
            end = time.perf_counter() + seconds / rounds / len(contenders)
            while True:
                start = time.perf_counter()
                function()
                times[name].append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def provenance(*modules):
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    versions = [f"{module.__name__} {module.__version__}" for module in modules]
    return ", ".join([f"commit {commit.stdout.strip() or 'unknown'}", platform.machine(), *versions])
