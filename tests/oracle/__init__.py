"""Debian's Darknet as an oracle, in a process of its own because its errors abort."""

import subprocess
from pathlib import Path

import numpy as np

LIBRARY = Path("/usr/lib/darknet")
CFGS = Path("/usr/share/darknet/cfg")


class Darknet:
    def __init__(self, folder):
        self.program, self.answer = folder / "oracle", folder / "answer"
        link = [f"-I{LIBRARY}/include", f"-L{LIBRARY}", f"-Wl,-rpath,{LIBRARY}", "-ldarknet"]
        subprocess.run(["gcc", Path(__file__).with_name("oracle.c"), "-o", self.program, *link], check=True)

    def __call__(self, command, *arguments, give=()):
        floats = b"".join(np.asarray(array, np.float32).tobytes() for array in give)
        done = subprocess.run(
            [self.program, command, self.answer, *map(str, arguments)], input=floats, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()[-2000:]
        return np.fromfile(self.answer, np.float32)
