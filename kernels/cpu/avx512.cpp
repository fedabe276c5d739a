// The CPU kernels under the compiler flags that setup.py gives to "avx512".
#include "module.h"

PYBIND11_MODULE(_avx512, module) { define_module(module); }
