"""Whether a call is large enough to repay being served."""

from collections.abc import Mapping

from torch import fx

from attnfast import heuristics
from attnfast.program.ir import Program, product
from attnfast.program.kernel_calls import FLOATS
from attnfast.program.sizes import value_of
from attnfast.runtime import fx_graphs
from attnfast.runtime.fx_graphs import PRODUCTS, module_in, name_of, tensors_of, work_of
from attnfast.runtime.refusal import NothingToGain
from attnfast.runtime.state import ON_KERNELS, Note

_CELLS = ("gru_cell", "lstm_cell", "int8_cell", "gru", "lstm")
# How many operators each counts as.
_OPERATORS = dict.fromkeys(_CELLS, 4) | {"linear": 2, "int8_linear": 2}


def _computed(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in graph.nodes if x.op != "placeholder" and tensors_of(x)]


def _work_of(graph: fx.Graph, of_an_element: int) -> int:
    """Estimate the graph's work, in multiply-adds."""
    work = 0
    for node in filter(fx_graphs.is_tensor, _computed(graph)):
        sizes = [fx_graphs.seen(x).numel() for x in node.all_input_nodes if fx_graphs.is_tensor(x)]
        work += sum(sizes) + fx_graphs.seen(node).numel() * of_an_element
        work += work_of(node) if name_of(node) in PRODUCTS else 0
    return work


def small_steps_in(graph: fx.Graph, trains: bool) -> float:
    """For how many small steps a call counts as written, in the wait for a further capture."""
    work = _work_of(graph, heuristics.WORK_OF_AN_ELEMENT_IN_TORCH)
    is_on_cpu = all(x.is_cpu for node in graph.nodes for x in tensors_of(node))
    work = work * is_on_cpu + len(_computed(graph)) * heuristics.WORK_OF_AN_OPERATOR
    return (3 if trains else 1) * work / heuristics.WORK_OF_A_SMALL_STEP


def is_small(graph: fx.Graph) -> bool:
    names = list(map(name_of, _computed(graph)))
    is_brief = len(names) < heuristics.FEWEST_OPERATORS and set(names).isdisjoint(_CELLS)
    return is_brief and _work_of(graph, heuristics.WORK_OF_AN_ELEMENT) < heuristics.SMALLEST_WORK


def on_kernels(program: Program, sizes: Mapping[str, int]) -> tuple[list[Note], bool]:
    """Notes on the step's products and cells of few rows, and whether they alone repay a call."""
    notes, weights = [], 0
    for x in [x for x in program.step if x.name in ("linear", "cell")]:
        rows = x.arguments["inputs"][0]
        are_many = value_of(rows.shape[0], sizes) > heuristics.MOST_ROWS_IN_TRAINING
        if are_many or rows.dtype not in FLOATS:
            continue
        for layer in x.arguments.get("layers") or [x.arguments["weights"]]:
            weight = layer.get("weight") or layer["weight_int8"]
            source = "".join(program.names[weight.buffer : weight.buffer + 1])
            if not source or "_parameters[" in source or "_buffers[" in source:
                what = "cell" if x.name == "cell" else "product"
                notes.append(Note(ON_KERNELS, module_in(source) or x.module, what))
                weights += value_of(product(weight.shape), sizes)
    has_cell = any(note.what == "cell" for note in notes)
    return notes, has_cell or len(notes) > 2 or weights >= heuristics.SMALLEST_WORK // 2


def is_short(graph: fx.Graph) -> bool:
    operators = sum([_OPERATORS.get(name_of(x), 1) for x in _computed(graph)])
    return operators < heuristics.FEWEST_OPERATORS_OF_A_GRAPH


def check_keeps_a_gpu_busy(graph: fx.Graph, why_no_graph: str) -> None:
    """Refuse a call so small that the host is the limit, since our Python adds to its time."""
    if _work_of(graph, heuristics.WORK_OF_AN_ELEMENT_ON_A_GPU) < heuristics.SMALLEST_WORK_ON_A_GPU:
        raise NothingToGain(f"on a GPU it is too small to gain without a graph, and {why_no_graph}")


def check_short_graph_pays(graph: fx.Graph, program: Program) -> None:
    attends = any(x.kind in ("scores", "attend") for x in program.step)
    work = _work_of(graph, heuristics.WORK_OF_AN_ELEMENT_ON_A_GPU)
    has_use = attends or any(x.name == "linear" for x in program.once)
    if work < heuristics.SMALLEST_WORK_OF_A_SHORT_GRAPH or not has_use:
        raise NothingToGain("on a GPU it has too few operators to gain")
