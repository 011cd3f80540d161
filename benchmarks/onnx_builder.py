"""Writes ONNX graphs by hand: `graph.Add(x, y)` adds a node, and returns its result's name."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

FLOAT, INTEGER, BOOLEAN = np.dtype("float32"), np.dtype("int64"), np.dtype("bool")
_CONTRIBUTED = "com.microsoft"  # the domain of ONNX Runtime's own operators


class Graph:
    """A string names a value of this graph or of one around it. Anything else is a constant."""

    def __init__(self, int8, numbers=None):
        self.int8, self._numbers = int8, numbers or itertools.count()
        self._nodes, self._constants, self._inputs = [], [], []

    def __getattr__(self, operator):
        def add(*inputs, results=1, **attributes):
            names = [self._new_name() for _ in range(results)]
            given = list(map(self._name_of, inputs))
            self._nodes.append(helper.make_node(operator, given, names, **attributes))
            return names[0] if results == 1 else names

        return add

    def input(self, dtype, name=None, shape=None):
        self._inputs.append(_declared(name or self._new_name(), dtype, shape))
        return self._inputs[-1].name

    def split(self, x, *sizes):
        return self.Split(x, sizes, axis=-1, results=len(sizes))

    def linear(self, rows, weight, bias):
        """A matrix times a weight `(outputs, inputs)`. In int8 the rows are quantised each time."""
        if not self.int8:
            return self.Gemm(rows, weight.T, bias)
        scales = np.abs(weight).max(1).clip(1e-30) / 127
        whole = (weight / scales[:, None]).round().astype(np.int8)
        return self.DynamicQuantizeMatMul(rows, whole.T, scales, "", bias, domain=_CONTRIBUTED)

    def loop(self, body, dtypes, first):
        """Repeat `body(graph, values) -> (goes_on, values)`, on named values of these dtypes."""
        inner = Graph(self.int8, self._numbers)
        inner.input(INTEGER, shape=())
        inner.input(BOOLEAN, shape=())
        goes_on, new = body(inner, {name: inner.input(dtype) for name, dtype in dtypes.items()})
        results = [(goes_on, BOOLEAN), *[(new[name], dtype) for name, dtype in dtypes.items()]]
        given = [first[name] for name in dtypes]
        last = self.Loop("", np.array(True), *given, body=inner.proto(results), results=len(dtypes))
        return dict(zip(dtypes, last, strict=True))

    def proto(self, results):
        """results has a name and a dtype for each."""
        outputs = [_declared(*result) for result in results]
        return helper.make_graph(self._nodes, "graph", self._inputs, outputs, self._constants)

    def model(self, results):
        versions = [helper.make_opsetid("", 18), helper.make_opsetid(_CONTRIBUTED, 1)]
        return helper.make_model(self.proto(results), opset_imports=versions, ir_version=8)

    def _new_name(self):
        return f"v{next(self._numbers)}"

    def _name_of(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(FLOAT) if array.dtype.kind == "f" else array
        self._constants.append(numpy_helper.from_array(array, self._new_name()))
        return self._constants[-1].name


def _declared(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
