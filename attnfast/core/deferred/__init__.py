"""Gradients that many steps share, computed once at the end of the backward pass.

Autograd would write and add a large gradient at every step. Here a step's backward only saves its
small vectors. Every step also depends on an empty token, so the token's backward runs after them
all, and turns what they saved into the gradient.

    tokens      the token, and the buffers that each backward pass has for itself
    keys        of a memory's keys, values and score vector
    matrices    of any matrix that steps multiply by
    weights     which weights have theirs deferred, and where
"""
