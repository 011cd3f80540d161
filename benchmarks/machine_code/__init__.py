"""What the GPU kernels compile to for sm_90. Run `python -m benchmarks.machine_code`."""
