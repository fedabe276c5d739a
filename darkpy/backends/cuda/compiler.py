"""Compiles a .cu file to a cubin with NVRTC, which needs no GPU, and keeps it on disk."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from darkpy.backends.cuda.sources import program as program_text
from darkpy.errors import DarkpyError
from darkpy.formats.files import cache_folder, make_folder, replacing

# Up to NVRTC 13.1, a generic lambda in device code is a host function without -default-device.
OPTIONS = ("--std=c++17", "-default-device", "--ftz=true", "--generate-line-info")
OLDEST_ARCHITECTURE = 50  # of NVRTC 12, the oldest that darkpy runs with


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise RuntimeError(f"NVRTC failed: {status!r}")
    return values


def nvrtc_version() -> str:
    try:
        from cuda.bindings import nvrtc

        major, minor = _checked(nvrtc.nvrtcVersion())  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise DarkpyError(
            "Compiling CUDA kernels needs NVRTC and cuda-bindings. Install darkpy's cuda12 or cuda13 extra."
        ) from error
    return f"{major}.{minor}"


def supported_architectures() -> list[int]:
    """What this NVRTC compiles for, oldest first: 90 is sm_90."""
    nvrtc_version()  # explains a missing NVRTC
    from cuda.bindings import nvrtc

    [architectures] = _checked(nvrtc.nvrtcGetSupportedArchs())
    return sorted(architectures)


def require_architecture(architecture: int) -> None:
    """Raises a DarkpyError of one line unless this NVRTC compiles for sm_<architecture>."""
    supported = supported_architectures()
    if architecture in supported:
        return
    if architecture < OLDEST_ARCHITECTURE:
        cure = f"darkpy needs sm_{OLDEST_ARCHITECTURE} (Maxwell) or later."
    elif architecture < supported[0]:
        cure = "An older card needs darkpy's cuda12 extra in place of cuda13."
    else:
        cure = "A newer card needs a newer NVRTC: pip install --upgrade 'cuda-toolkit[cublas,cudart,nvrtc]'"
    names = ", ".join(f"sm_{number}" for number in supported)
    raise DarkpyError(f"NVRTC {nvrtc_version()} cannot compile for sm_{architecture}, only for {names}. {cure}")


def compile_cubin(unit: Path, architecture: int, precision: int, *extra_options: str) -> tuple[bytes, str]:
    """The cubin for sm_<architecture>, and the compiler's log."""
    require_architecture(architecture)
    from cuda.bindings import nvrtc

    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture=sm_{architecture}", *extra_options)]
    text = program_text(unit, precision).encode()
    [program] = _checked(nvrtc.nvrtcCreateProgram(text, unit.name.encode(), 0, [], []))
    try:
        [failed] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(
                f"NVRTC {nvrtc_version()} does not compile {unit} for sm_{architecture} "
                f"with PRECISION {precision}:\n{log.decode()}"
            )
        cubin = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_path(stem: str, *key: object) -> Path:
    """A place in the user's cache for what follows from `key` and from how we compile."""
    digest = hashlib.sha256(repr((key, OPTIONS, nvrtc_version())).encode()).hexdigest()[:20]
    return cache_folder() / f"{stem}-{digest}"


@contextmanager
def writing_cache() -> Iterator[None]:
    """Adds the cure to an error from writing into the cache."""
    try:
        yield
    except DarkpyError as error:
        raise DarkpyError(f"{error}. Set XDG_CACHE_HOME to a folder that you can write to.") from error


def cached_cubin(unit: Path, architecture: int, precision: int) -> Path:
    """Compiles the unit unless the cache has it. A cache that has it may be read-only."""
    path = cache_path(f"{unit.stem}-sm{architecture}", program_text(unit, precision)).with_suffix(".cubin")
    if os.path.exists(path):  # Path.exists raises inside a folder that we may not search
        return path
    with writing_cache():
        make_folder(path.parent)
    cubin, _ = compile_cubin(unit, architecture, precision)
    with writing_cache(), replacing(path) as file:
        file.write(cubin)
    return path
