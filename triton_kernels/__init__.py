"""The Triton kernels, installed as `attnfast.triton_kernels`. docs/triton.md has their design."""
