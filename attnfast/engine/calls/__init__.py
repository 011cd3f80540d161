"""Captures one call of a method, for a loop that stays the user's own.

    site        when to capture a method, and which capture serves a call
    compiler    the whole pipeline, in one function:
      attention       fuses the scores and the weighted sum
      hoisting        splits off `once`, such as the projection of the keys
      native_runner   runs the rest as a Program: on a CPU, without gradients
      torch_runner    runs it on autograd functions otherwise
    remembering       keeps the results of `once`, while its inputs keep their bytes
    sharing           lets many steps differentiate through those results
    state             what a run may keep, and what it reports

Only `site` and `state` are imported before the first capture.
"""
