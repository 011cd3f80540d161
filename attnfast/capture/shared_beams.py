"""A sentence's beams all hold the same of whatever the step never changes, such as its keys.

So such a tensor is replaced by its first beam, expanded. `attention` sees through the expansion:
it projects the keys of one beam, and makes the others into queries.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from attnfast.capture.attention.replay import example, reads_no_elements
from attnfast.capture.dynamo import STEP_RESULTS
from attnfast.core import torch_internals


def share_beams(graph: fx.Graph, invariant: Mapping[int, fx.Node]) -> None:
    """invariant has those inputs, by their place among the results."""
    start = next(node for node in graph.nodes if node.op != "placeholder")
    (end,) = graph.find_nodes(op="call_function", target=STEP_RESULTS)

    def call(function: Any, *arguments: Any, **options: Any) -> fx.Node:
        with graph.inserting_before(start):
            node = graph.call_function(function, arguments, options)
        with torch_internals.with_fakes_like(example(arguments[0])):
            node.meta["example_value"] = function(*fx.node.map_arg(arguments, example), **options)
        return node

    results = list(end.args[0])  # type: ignore[arg-type]
    for place, node in invariant.items():
        users = [user for user in node.users if user is not end and not reads_no_elements(user)]
        sizes = [call(torch.ops.aten.sym_size.int, node, dim) for dim in range(example(node).dim())]
        expanded = call(torch.broadcast_to, call(torch.narrow, node, 1, 0, 1), sizes)
        copy = call(torch.clone, expanded, memory_format=torch.contiguous_format)
        for user in users:
            user.replace_input_with(node, copy)
        results[place] = node
    end.update_arg(0, results)
