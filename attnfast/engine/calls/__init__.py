"""Captures one call of a method, for a loop that stays the user's own.

    site        when to capture a method, and which capture serves a call
    compiler    the whole pipeline, in one function:
      costs           says what is too small to gain
      attention       fuses the scores and the weighted sum
      hoisting        splits off `once`, such as the projection of the keys
      lowered         makes a Program of a call without gradients, for:
        native_runner   on a CPU
        graph_runner    on a GPU, which checks `once` on the device
      torch_runner    runs any other call on autograd functions
    once_cache        keeps the results of `once`, while its inputs keep their bytes
    sharing           lets many steps differentiate through those results
    state             what a run may keep, and what it reports

Only `site` and `state` are imported before the first capture.
"""
