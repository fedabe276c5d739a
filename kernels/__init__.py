"""Kernel sources, installed as darkpy.kernels so that NVRTC can compile them on first use."""
