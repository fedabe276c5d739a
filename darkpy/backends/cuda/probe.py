"""What this machine has of CUDA, found without importing CuPy, which takes a second."""

import ctypes
from functools import cache
from importlib.util import find_spec


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver runs, or None without a driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def device_count() -> int:
    driver, count = _driver(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def obstacle() -> str | None:
    """Why CUDA cannot be used here and what to do about it, or None if it can."""
    version = driver_version()
    if version is None:
        return "CUDA needs an NVIDIA driver, and none is installed."
    if version[0] < 12:
        return f"The NVIDIA driver runs CUDA {version[0]}.{version[1]}, and darkpy needs 12 or later."
    if not (find_spec("cupy") and find_spec("cuda") and find_spec("cuda.bindings")):
        major = min(version[0], 13)
        return (
            "There is an NVIDIA driver, but CuPy or cuda-bindings is missing. To use the GPU:\n"
            f"  pip install cupy-cuda{major}x 'cuda-toolkit[cublas,cudart,nvrtc]=={major}.*' "
            f"'cuda-bindings=={major}.*'"
        )
    if device_count() == 0:
        return "The NVIDIA driver finds no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES."
    return None
