"""Compiles a .cu file to a cubin with NVRTC, which needs no GPU, and keeps it on disk."""

import hashlib
import os
from pathlib import Path
from typing import Any

from darkpy.backends.cuda.sources import expanded
from darkpy.errors import DarkpyError
from darkpy.formats.files import make_folder, replacing

OPTIONS = ("--std=c++17", "--ftz=true", "--generate-line-info")


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise RuntimeError(f"NVRTC failed: {status!r}")
    return values


def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    return "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))


def compile_cubin(unit: Path, architecture: int, *extra_options: str) -> tuple[bytes, str]:
    """The cubin for sm_<architecture>, and the compiler's log."""
    from cuda.bindings import nvrtc

    if architecture not in _checked(nvrtc.nvrtcGetSupportedArchs())[0]:
        raise DarkpyError(
            f"NVRTC {nvrtc_version()} cannot compile for this GPU (sm_{architecture}). "
            "Cards before Turing need darkpy's cuda12 extra, the newest ones cuda13."
        )
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture=sm_{architecture}", *extra_options)]
    [program] = _checked(nvrtc.nvrtcCreateProgram(expanded(unit).encode(), unit.name.encode(), 0, [], []))
    try:
        [failed] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"{unit} does not compile:\n{log.decode()}")
        cubin = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(unit: Path, architecture: int) -> Path:
    key = hashlib.sha256(repr((expanded(unit), OPTIONS, nvrtc_version())).encode()).hexdigest()[:20]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "darkpy"
    path = folder / f"{unit.stem}-sm{architecture}-{key}.cubin"
    if not path.exists():
        cubin, _ = compile_cubin(unit, architecture)
        with replacing(make_folder(folder) / path.name) as file:
            file.write(cubin)
    return path
