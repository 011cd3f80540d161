"""`with attnfast.fused(model):`, which speeds up a decoder's own code as it runs.

`scope` takes over the calls of the model's modules, and `modules` serves its products and cells.
Some of their results are `tensors` that put off large operations. `forms` follows those with the
compile backend's algebra, and `evaluation` runs the kernels once a reduction completes one. All
that is put off or reused reads private copies, which `held` proves equal to the user's tensors.
"""
