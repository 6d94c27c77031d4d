"""Rewrites an ONNX graph to multiply in int8, with standard operators.

ONNX Runtime's `quantize_dynamic` finds one scale for a whole batch, so a text's answer depends on the texts beside it.
Here each token has a scale of its own.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_OF_THE_HEAD = ("/output/", "/dense/", "/classifier/")  # which is small, and stays as it is
_LARGEST_WEIGHT = 63  # with 127, sums overflow on processors without VNNI
_ROWS_OF_A_VOCABULARY = 2000
_LARGEST_FILE = 2_000_000_000


def quantize(source: Path, target: Path) -> None:
    model = onnx.load(source)
    _Rewriter(model.graph).rewrite()
    is_large = sum(len(each.raw_data) for each in model.graph.initializer) > _LARGEST_FILE
    onnx.save(model, target, save_as_external_data=is_large, location=f"{target.name}.data")


class _Rewriter:
    def __init__(self, graph: Any) -> None:
        self._graph, self._nodes = graph, list[Any]()
        self._weights = {each.name: each for each in graph.initializer}
        self._added: dict[str, np.ndarray] = {}
        self._made: set[str] = set()

    def rewrite(self) -> None:
        graph = self._graph
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in self._weights:  # layers that share a matrix
                self._weights[node.output[0]] = self._weights[node.input[0]]
            if node.name.startswith(_OF_THE_HEAD) or not (self._product(node) or self._lookup(node)):
                self._nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        uses = Counter(name for node in self._nodes for name in node.input)
        nodes = [
            each
            for each in self._nodes
            if each.op_type != "Identity" or each.output[0] not in self._weights or uses[each.output[0]]
        ]
        used = {name for node in nodes for name in node.input}
        del graph.node[:]
        graph.node.extend(nodes)
        for place in reversed(range(len(graph.initializer))):
            if graph.initializer[place].name not in used:
                del graph.initializer[place]
        graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in self._added.items())

    def _product(self, node: Any) -> bool:
        weight = self._weights.get(node.input[1]) if node.op_type in ("MatMul", "Gemm") else None
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute} if weight else {}
        is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
        if weight is None or len(weight.dims) != 2 or not is_plain:
            return False
        matrix, name = numpy_helper.to_array(weight), f"{weight.name}.{given.get('transB', 0)}"
        whole, scales = _rounded(matrix.T if given.get("transB") else matrix, 0, _LARGEST_WEIGHT)
        source, output, middle = node.input[0], node.output[0], self._constant("int8.middle", np.uint8(128))
        sizes = self._node("ReduceMax", [self._node("Abs", [source], f"{source}.abs")], f"{source}.max", axes=[-1])
        shares = self._node("Div", [source, sizes], f"{source}.share")
        step = self._constant("int8.step", np.float32(1 / 127))
        small = self._node("QuantizeLinear", [shares, step, middle], f"{source}.uint8")
        sums = self._node("MatMulInteger", [small, self._constant(f"{name}.int8", whole), middle], f"{output}.int32")
        floats = self._node("Cast", [sums], f"{output}.float", to=TensorProto.FLOAT)
        scaled = self._node("Mul", [floats, self._constant(f"{name}.scale", scales[0] / 127)], f"{output}.scaled")
        if len(node.input) == 2:
            self._node("Mul", [scaled, sizes], output)
        else:
            self._node("Add", [self._node("Mul", [scaled, sizes], f"{output}.product"), node.input[2]], output)
        return True

    def _lookup(self, node: Any) -> bool:
        table = self._weights.get(node.input[0]) if node.op_type == "Gather" else None
        if table is None or len(table.dims) != 2 or table.dims[0] < _ROWS_OF_A_VOCABULARY:
            return False
        (whole, scales), ids, output = _rounded(numpy_helper.to_array(table), 1, 127), node.input[1], node.output[0]
        rows = self._node("Gather", [self._constant(f"{table.name}.int8", whole), ids], f"{output}.int8")
        sizes = self._node("Gather", [self._constant(f"{table.name}.scale", scales), ids], f"{output}.scale")
        self._node("Mul", [self._node("Cast", [rows], f"{output}.float", to=TensorProto.FLOAT), sizes], output)
        return True

    def _node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        """Once, though several products share an input."""
        if output not in self._made:
            self._made.add(output)
            self._nodes.append(helper.make_node(kind, inputs, [output], name=f"{output}.{kind}", **attributes))
        return output

    def _constant(self, name: str, value: Any) -> str:
        self._added[name] = np.asarray(value)
        return name


def _rounded(matrix: np.ndarray, axis: int, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers, and the scales by which they give the matrix."""
    scales = np.abs(matrix).max(axis, keepdims=True).clip(1e-30) / np.float32(largest)
    return np.round(matrix / scales).astype(np.int8), scales
