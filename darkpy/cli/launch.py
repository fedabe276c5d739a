"""The command on several ranks: starting them for -gpus, and keeping all but one of them quiet."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NoReturn

from darkpy.errors import DarkpyError, require
from darkpy.ranks import launched, world

GRACE_SECONDS = 3


def listed_gpus(arguments: list[str]) -> list[str]:
    """Those of `-gpus 0,1`, which any command that can use several ranks takes."""
    return arguments[arguments.index("-gpus") + 1].split(",") if "-gpus" in arguments[:-1] else []


def start_ranks(arguments: list[str]) -> NoReturn:
    """Becomes mpiexec, which runs the same command without -gpus."""
    from darkpy.backends.cuda import probe

    gpus, at = listed_gpus(arguments), arguments.index("-gpus")
    if launched() > 1:
        raise DarkpyError("-gpus starts ranks, and these are ranks already. Leave it out.")
    if obstacle := probe.obstacle():
        raise DarkpyError(obstacle)
    present = [str(index) for index in range(probe.device_count())]
    if len(set(gpus)) < len(gpus) or not set(gpus) <= set(present):
        raise DarkpyError(f"-gpus {','.join(gpus)}: name each GPU once, out of {','.join(present)}")
    require("mpi4py", "-gpus")
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    if mpiexec is None:
        raise DarkpyError("-gpus needs mpiexec:\n  pip install mpich")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    command = [
        mpiexec,
        "-n",
        str(len(gpus)),
        sys.executable,
        "-P",
        "-m",
        "darkpy",
        *arguments[:at],
        *arguments[at + 2 :],
    ]
    os.execve(mpiexec, command, os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(visible[int(gpu)] for gpu in gpus)})


@contextmanager
def as_rank(shares_work: bool) -> Iterator[None]:
    """Only the leader talks. Another rank reports an error only if the leader has not met it too and ended the job."""
    ranks = world()
    if ranks.size > 1 and not shares_work:
        if ranks.leads:
            raise DarkpyError("only train, valid and test run on several ranks")
        sys.exit(2)
    with ranks.together():
        if ranks.leads:
            yield
            return
        try:
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
                yield
        except DarkpyError:
            time.sleep(GRACE_SECONDS)
            raise
