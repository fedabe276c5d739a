import platform
from typing import TYPE_CHECKING

import typer

from darkpy import __version__
from darkpy.cli import options
from darkpy.cli.terminal import show, show_table

if TYPE_CHECKING:
    from darkpy.backends.cuda import CudaBackend


def doctor(
    device: options.Device = "auto", precision: options.Precision = "fp32", threads: options.Threads = None
) -> None:
    """Report the devices and check each CUDA kernel."""
    from importlib import metadata

    from darkpy.backends import open_backend
    from darkpy.backends.cuda import CudaBackend, probe

    driver, obstacle = probe.driver_version(), probe.obstacle()
    cupys = [f"{name} {metadata.version(name)}" for name in metadata.packages_distributions().get("cupy", [])]
    rows = [
        ("darkpy", f"{__version__}, Python {platform.python_version()}, NumPy {metadata.version('numpy')}"),
        ("CPU", open_backend("cpu", threads=threads).description),
        ("driver", "CUDA {}.{}".format(*driver) if driver else "none"),
        ("CuPy", " and ".join(cupys) + " (they clash: keep one)" * (len(cupys) > 1) or "none"),
    ]
    show_table(rows, "<<")
    if obstacle and device == "auto":
        return show(f"No GPU is in use. {obstacle}")
    ops = open_backend(device, precision, threads)
    if isinstance(ops, CudaBackend):
        report_kernels(ops)


def report_kernels(ops: "CudaBackend") -> None:
    from darkpy.backends.cuda.compiler import nvrtc_version
    from darkpy.debug.kernel_check import check_kernels

    show(f"{ops.description}: sm_{ops.runtime.architecture}, {ops.free_memory() / 1e9:.1f} GB free")
    show(f"NVRTC {nvrtc_version()}")
    errors = dict(sorted(check_kernels(ops).items()))
    rows = [(name, f"{error:.1%}", "ok" if error <= 1 else "WRONG") for name, error in errors.items()]
    show_table([("kernel", "of the error allowed", ""), *rows], "<><")
    if not all(error <= 1 for error in errors.values()):
        raise typer.Exit(1)
