"""Finds additive scores in a captured graph, however they are spelled.

`replay` shows which ATen operators a node runs. `rules` applies them to the `values` that stand for
tensors, each a sum of small terms that is never built. When such a sum has been activated and is
reduced, `scores` writes a `recipe` for the fused call, and `rewrite` puts that in the graph.
In a decoder's step, `sums` does the same for the weighted sum, and `convolutions` turns a location
term into a low-rank one. The compile backend and `attnfast.fused` use the same rules.
"""
