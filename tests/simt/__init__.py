"""An emulator that runs the CUDA kernels on the CPU. docs/cuda.md says what it checks."""
