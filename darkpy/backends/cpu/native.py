"""Finds the build of kernels/cpu that suits this processor."""

from importlib import import_module
from types import ModuleType


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""
    return list(load("portable").instruction_sets())


def load(instruction_set: str) -> ModuleType:
    return import_module(f"darkpy.backends.cpu._{instruction_set}")
