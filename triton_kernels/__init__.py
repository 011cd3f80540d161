"""The Triton kernels, installed as `attnfast.triton_kernels`.

docs/internals/triton.md has their design.
"""
