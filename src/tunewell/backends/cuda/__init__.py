"""CUDA kernels, and HIP kernels, whose runtime is modelled on CUDA's."""
