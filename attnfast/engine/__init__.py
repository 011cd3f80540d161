"""Turns a decoder's step into a Program, and runs that without Python.

    cache       when to capture a step, and which capture serves a call
    compiler    the whole pipeline, in one function:
      dynamo, guards    Python -> a graph, and the conditions under which it holds
      lowering          the graph -> a Program (`program`), by way of `decompositions`
      passes/           attention, loop invariants, products, buffers
    interpreter         runs a Program in torch. It and `definitions` say what one means
    native              runs it on a backend's kernels (`kernel_calls`, `bytecode`)

A step here is `function(given, *context) -> results`, with two lists of tensors that start with
(B, beams). given[0] is new at each step, and results[0] is what the step is for. The others are the
state: results[i] becomes given[i]. Only `cache` is imported before the first capture.
"""
