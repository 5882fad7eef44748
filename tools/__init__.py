"""The drivers behind `make cuda-check` and `make gpu-check`."""
