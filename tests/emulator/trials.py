"""The process in which an emulated back end runs its trials. EMULATOR_FAULT may hold an edit to the kernels."""

import json
import os
import pickle
import sys

from darkpy.backends.cuda import CudaBackend
from darkpy.backends.cuda.trials import run_trials
from emulator import EmulatedRuntime

old, new = json.loads(os.environ.get("EMULATOR_FAULT", '["", ""]'))
runtime = EmulatedRuntime(edit=lambda source: source.replace(old, new))
run_trials(CudaBackend(runtime, sys.argv[1]), pickle.load(sys.stdin.buffer))
