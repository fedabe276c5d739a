// The CPU kernels under the compiler flags that setup.py gives to "portable".
#include "module.h"

PYBIND11_MODULE(_portable, module) { define_module(module); }
