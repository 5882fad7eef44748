"""An emulator that runs the CUDA kernels on the CPU. docs/cuda-checks.md says what it checks."""
