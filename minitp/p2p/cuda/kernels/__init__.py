"""The kernels: CUDA C++ in the .cu files, and one in Triton."""
