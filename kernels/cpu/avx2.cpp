// The CPU kernels under the compiler flags that setup.py gives to "avx2".
#include "module.h"

PYBIND11_MODULE(_avx2, module) { define_module(module); }
