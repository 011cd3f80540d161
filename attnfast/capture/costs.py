"""Whether a call is large enough to repay being served."""

import math

from torch import fx

from attnfast import heuristics
from attnfast.capture.attention.replay import example, name_of, tensors_of
from attnfast.core.operands import DTYPES
from attnfast.program.ir import Program
from attnfast.runtime import fx_graphs
from attnfast.runtime.refusal import NothingToGain
from attnfast.training.hoisting import PRODUCTS, work_of

# Where in their arguments these have their first weight.
_WEIGHTS = {"linear": 1, "int8_linear": 1, "gru_cell": 2, "lstm_cell": 2, "int8_cell": 2}
_WEIGHTS |= {"gru": 2, "lstm": 2}


def _computed(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in graph.nodes if x.op != "placeholder" and tensors_of(x)]


def is_small(graph: fx.Graph) -> bool:
    computed = _computed(graph)
    if len(computed) >= heuristics.FEWEST_OPERATORS or any(
        _WEIGHTS.get(name_of(x)) == 2 for x in computed
    ):
        return False
    return _work_of(graph, heuristics.WORK_OF_AN_ELEMENT) < heuristics.SMALLEST_WORK


def _work_of(graph: fx.Graph, of_an_element: int) -> int:
    """In multiply-adds."""
    work = 0
    for node in filter(fx_graphs.is_tensor, _computed(graph)):
        sizes = [fx_graphs.seen(x).numel() for x in node.all_input_nodes if fx_graphs.is_tensor(x)]
        work += sum(sizes) + fx_graphs.seen(node).numel() * of_an_element
        if name_of(node) in PRODUCTS:
            work += work_of(node)
    return work


def products_of_few_rows(graph: fx.Graph) -> list[tuple[str, str, int]]:
    """For each, the name of its module, what it is, and the size of its first weight."""
    found = []
    for node in graph.nodes:
        if (place := _WEIGHTS.get(name_of(node))) is None or len(node.args) <= place:
            continue
        rows, weight = node.args[0], node.args[place]
        weight = weight[0] if isinstance(weight, list | tuple) else weight
        count = math.prod(fx_graphs.seen(rows).shape[:-1])
        if count <= heuristics.MOST_ROWS_IN_TRAINING and example(rows).dtype in DTYPES:
            what = "product" if place == 1 else "cell"
            found.append((fx_graphs.submodule_of(weight), what, fx_graphs.seen(weight).numel()))
    return found


def is_short(graph: fx.Graph) -> bool:
    computed = _computed(graph)
    return (
        sum([2 ** _WEIGHTS.get(name_of(x), 0) for x in computed])
        < heuristics.FEWEST_OPERATORS_OF_A_GRAPH
    )


def check_keeps_a_gpu_busy(graph: fx.Graph, why_no_graph: str) -> None:
    """Otherwise its time is the host's, of which our Python takes more than torch's C++."""
    if _work_of(graph, heuristics.WORK_OF_AN_ELEMENT_ON_A_GPU) < heuristics.SMALLEST_WORK_ON_A_GPU:
        raise NothingToGain(f"on a GPU it is too small to gain without a graph, and {why_no_graph}")


def check_short_graph_pays(graph: fx.Graph, program: Program) -> None:
    attends = any(x.kind in ("scores", "attend") for x in program.step)
    is_large = (
        _work_of(graph, heuristics.WORK_OF_AN_ELEMENT_ON_A_GPU)
        >= heuristics.SMALLEST_WORK_OF_A_SHORT_GRAPH
    )
    if not (is_large and (attends or any(x.name == "linear" for x in program.once))):
        raise NothingToGain("on a GPU it has too few operators to gain")
