"""Reading an ONNX file as data. Nothing in it is run, no path is followed, and only a chain of layers comes out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from pydantic import ValidationError

from mpc_service.contract import limits
from mpc_service.contract.models.layers import Activation, Conv, Dense, Dropout, Pool, Shape
from mpc_service.contract.models.onnx.chains import Chain
from mpc_service.contract.models.onnx.classifiers import HEAD_OPERATORS, remove_head
from mpc_service.contract.models.onnx.nodes import Options, options_of, refuse, values_of

_ANY_ROWS = 1_000_003  # Stands for a number of rows that the file leaves open. No row has so many values.
_SHAPE_ITEMS = 8
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_CONSTANT_FOLDERS: dict[str, Callable[..., Any]] = {
    "Identity": lambda _, value: value,
    "Cast": lambda options, value: _cast(options["to"], value),
    "Transpose": lambda options, value: np.transpose(value, options.get("perm")),
    "Reshape": lambda _, value, shape: value.reshape(shape),
    "Unsqueeze": lambda options, value, axes=None: np.expand_dims(value, _axes(options, axes)),
    "Squeeze": lambda options, value, axes=None: np.squeeze(value, _axes(options, axes) or None),
    "Gather": lambda _, shape, index: _shape_like(shape)[_shape_like(index)],
    "Slice": lambda _, shape, start, end, axis=0, step=1: _shape_like(shape)[start.item() : end.item() : np.max(step)],
    "Concat": lambda _, *shapes: _shape_like(np.concatenate(list(map(_shape_like, shapes[:_SHAPE_ITEMS])))),
}
_ROW_OPERATORS = {
    *("Gemm", "MatMul", "Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"),
    *("Relu", "Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Dropout", "Identity"),
    *("BatchNormalization", "Add", "Sub", "Mul", "Div", "Flatten", "Reshape", "Squeeze", "Unsqueeze"),
    *("Cast", "Scaler", "LinearRegressor", "LinearClassifier"),
}
_ML_OPERATORS = {"Scaler", "LinearRegressor", "LinearClassifier", "ArrayFeatureExtractor", "Normalizer", "ZipMap"}
OPERATORS = sorted({*_ROW_OPERATORS, *_CONSTANT_FOLDERS, "Constant", "Shape"})
# An attribute that is given must have this value, or be a list of it.
_REQUIRED_ATTRIBUTES: Options = {
    "group": 1,
    "dilations": 1,
    "ceil_mode": 0,
    "transA": 0,
    "training_mode": 0,
}


def read_graph(content: bytes) -> Chain:
    """Read an untrusted ONNX file as a chain of layers, or raise a JobError that says what is not supported."""
    if len(content) > limits.GRAPH_BYTES:
        refuse(f"it is longer than the limit of {limits.GRAPH_BYTES:,} bytes; use a smaller network")
    try:
        graph = onnx.ModelProto.FromString(content).graph
        if not 0 < len(graph.node) <= limits.GRAPH_NODES:
            refuse(f"it has {len(graph.node):,} nodes, and must have 1 to {limits.GRAPH_NODES:,}")
        is_classifier = len(graph.output) == 2
        operators = {*OPERATORS, *HEAD_OPERATORS} if is_classifier else {*OPERATORS}
        if unsupported := sorted({name for node in graph.node for name in _unsupported(node, operators)}):
            refuse(f"it uses {', '.join(unsupported[:50])}. Replace those; supported are {', '.join(OPERATORS)}")
        classes = remove_head(graph) if is_classifier else []
        with np.errstate(all="ignore"):
            chain = _chain_of(graph)
        if is_classifier:
            chain.name_classes(classes)
        return chain
    except ValidationError as error:
        fault = error.errors()[0]
        refuse(f"a layer is past this service's limits ({'.'.join(map(str, fault['loc']))}: {fault['msg']}); change it")
    except (DecodeError, ValueError, TypeError, IndexError, KeyError, ZeroDivisionError, OverflowError):
        refuse("it is not a sound ONNX model; export it again")


def _unsupported(node: onnx.NodeProto, operators: set[str]) -> list[str]:
    """Name the node's operator if it is not supported, or else each of its attributes that is not."""
    domains = ["ai.onnx.ml"] if node.op_type in _ML_OPERATORS else ["", "ai.onnx"]
    if node.domain not in domains or node.op_type not in operators:
        return [f"{node.domain[:40]}.{node.op_type[:40]}".removeprefix(".")]
    options = options_of(node)
    problems = []
    for key in _REQUIRED_ATTRIBUTES.keys() & options.keys():
        if np.any(np.array(options[key]) != _REQUIRED_ATTRIBUTES[key]):
            problems.append(key)
    pads = options.get("pads", [])
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        problems.append("uneven pads")
    if node.op_type == "Cast" and options["to"] not in (*_FLOATS, *_INTEGERS):
        problems.append("a type that rounds")
    if node.op_type == "LinearRegressor" and options.get("post_transform", b"NONE") != b"NONE":
        problems.append("post_transform")
    return [f"{node.op_type} with {problem}" for problem in problems]


def _constant(tensor: onnx.TensorProto) -> np.ndarray:
    values = values_of(tensor)
    return values.astype(np.int64 if values.dtype.kind in "iub" else np.float64, casting="same_kind")


def _cast(to: int, values: np.ndarray) -> np.ndarray:
    """Convert a constant. It is not copied unless it is as small as a shape, since a file can cast it many times."""
    dtype = np.float64 if to in _FLOATS else np.int64
    return values if values.dtype == dtype else _shape_like(values).astype(dtype)


def _chain_of(graph: onnx.GraphProto) -> Chain:
    """Walk the nodes in order. Those of constants and shapes are folded, and each other must extend the chain."""
    known = {tensor.name: _constant(tensor) for tensor in graph.initializer if tensor.data_type != tensor.STRING}
    stored = {tensor.name for tensor in graph.initializer}
    first, *absent_weights = (value for value in graph.input if value.name not in stored)
    for value in absent_weights:  # Weights that the file lacks.
        known[value.name] = np.broadcast_to(np.nan, _shape(value))
    if sum(values.size for values in known.values()) > 2 * limits.PARAMETERS:
        refuse(f"it has more than {limits.PARAMETERS:,} weights; use a smaller network")
    rows, *shape = _shape(first)
    if 0 in shape or math.prod(shape) > limits.COLUMNS:
        refuse(f"its first input must have rows first, and then a fixed shape of at most {limits.COLUMNS:,} values")
    chain = Chain(tuple(shape), has_weights=not absent_weights)
    rows = rows or _ANY_ROWS
    current = first.name
    shapes = {current: chain.shape}
    for node in graph.node:
        options = options_of(node)
        names = [name for name in node.input if name]
        if node.op_type == "Constant":
            (value,) = options.values()
            if isinstance(value, onnx.TensorProto):
                known[node.output[0]] = _constant(value)
            else:
                known[node.output[0]] = _shape_like(np.array(value) + 0)  # Adding 0 refuses all but numbers.
        elif node.op_type == "Shape":
            full_shape = known[names[0]].shape if names[0] in known else (rows, *shapes[names[0]])
            known[node.output[0]] = np.array(full_shape[options.get("start") : options.get("end")])
        elif all(name in known for name in names) and node.op_type in _CONSTANT_FOLDERS:
            known[node.output[0]] = np.asarray(_CONSTANT_FOLDERS[node.op_type](options, *map(known.get, names)))
        else:
            if node.op_type in ("Add", "Mul") and names[0] in known:
                names.reverse()
            extends_chain = names[0] == current and all(name in known for name in names[1:])
            if not extends_chain or node.op_type not in _ROW_OPERATORS:
                refuse(f"its {node.op_type} is not a step in one chain of layers; take out branches and transposes")
            _add_operator(chain, node.op_type, options, [known[name] for name in names[1:]], rows)
            current = node.output[1] if node.op_type == "LinearClassifier" else node.output[0]
            shapes[current] = chain.shape
    if [value.name for value in graph.output] != [current]:
        refuse("it must have one output, at the end of its layers")
    return chain


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    return [max(0, side.dim_value) for side in value.type.tensor_type.shape.dim]


def _shape_like(values: np.ndarray) -> np.ndarray:
    """Refuse a constant that is larger than a shape, so that folding constants cannot take much memory."""
    if values.size > _SHAPE_ITEMS or values.ndim > 1:
        refuse("it gathers or joins more than shapes; export it with its constants folded")
    return values


def _axes(options: Options, given: np.ndarray | None = None) -> tuple[int, ...]:
    return tuple(options.get("axes", []) if given is None else given.reshape(-1).tolist())


def _add_operator(chain: Chain, operator: str, options: Options, constants: list[np.ndarray], rows: int) -> None:
    """Extend the chain by one operator, whose inputs after the first are `constants`."""
    rank = 1 + len(chain.shape)
    match operator:
        case "Gemm" | "MatMul":
            weight = (constants[0] if options.get("transB") else constants[0].T) * options.get("alpha", 1)
            chain.weighted(Dense(units=len(weight)), weight)
            if constants[1:]:
                chain.affine(1, constants[1] * options.get("beta", 1))
        case "Conv":
            weight = constants[0] if constants[0].ndim > 3 else constants[0][:, :, None]
            window = _window(options | {"kernel_shape": constants[0].shape[2:]}, chain.shape)
            chain.weighted(Conv(units=len(weight), **window), weight)
            if constants[1:]:
                chain.affine(1, constants[1].reshape(-1, *[1] * (rank - 2)))
        case "MaxPool" | "AveragePool":
            pool = Pool(op="max" if operator == "MaxPool" else "average", **_window(options, chain.shape))
            if pool.op == "average" and any(pool.padding) and not options.get("count_include_pad"):
                refuse("its AveragePool has padding that does not count; set count_include_pad, or do not pad")
            chain.add(pool)
        case "GlobalAveragePool" | "ReduceMean":
            if operator == "ReduceMean":
                axes = sorted(axis % rank for axis in _axes(options, *constants))
                if axes != list(range(2, rank)):
                    refuse("its ReduceMean is not over each channel's places; use AdaptiveAvgPool with a size of 1")
            chain.add(Pool(op="average", **_window({"kernel_shape": chain.shape[1:]}, chain.shape)))
            chain.reshape(chain.shape if options.get("keepdims", 1) else chain.shape[:1])
        case "Relu" | "Tanh" | "Sigmoid":
            chain.add(Activation.model_validate({"op": operator.lower()}))
        case "Softmax" | "LogSoftmax":
            if rank != 2 or options.get("axis", 1) % rank != 1:
                refuse(f"its {operator} is not over each row's classes; set its dimension to 1")
            chain.end_in_probabilities()
        case "Dropout":
            rate = float(constants[0]) if constants else options.get("ratio", 0.5)
            if rate and constants[1:] and constants[1]:  # Only a file that was exported for training drops anything.
                chain.add(Dropout(rate=round(rate, 6)))
        case "BatchNormalization":
            scale, shift, mean, variance = (part.reshape(-1, *[1] * (rank - 2)) for part in constants)
            factor = scale / np.sqrt(variance + options.get("epsilon", 1e-5))
            chain.affine(factor, shift - mean * factor)
        case "Add" | "Sub":
            chain.affine(1, constants[0] if operator == "Add" else -constants[0])
        case "Mul" | "Div":
            if operator == "Div" and constants[0].dtype == np.int64:
                refuse("its Div is of integers, and so rounds; cast the input to float first")
            chain.affine(constants[0] if operator == "Mul" else 1 / constants[0], 0)
        case "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze":
            chain.reshape(_reshaped(operator, options, constants, (rows, *chain.shape)))
        case "Cast":
            if options["to"] not in _FLOATS:
                refuse("its Cast rounds values to integers; cast only to float or double")
        case "Scaler":
            scale = np.array(options["scale"], float)
            chain.affine(scale, -scale * np.array(options["offset"], float))
        case "LinearRegressor":
            _add_linear_model(chain, options, options.get("targets", 1))
        case "LinearClassifier":
            _add_linear_model(chain, options, len(options.get("classlabels_ints") or options["classlabels_strings"]))
            match options.get("post_transform"):
                case b"SOFTMAX":
                    chain.end_in_probabilities()
                case b"LOGISTIC":
                    chain.add(Activation(op="sigmoid"))
                case _:
                    refuse(
                        "it gives scores that are not logits; export a classifier with predict_proba, not raw_scores"
                    )


def _add_linear_model(chain: Chain, options: Options, scores: int) -> None:
    """Extend the chain by a dense layer whose weights are in a node's attributes."""
    weight = np.array(options["coefficients"], float).reshape(scores, -1)
    chain.weighted(Dense(units=scores), weight)
    chain.affine(1, np.array(options.get("intercepts", 0), float))


def _window(options: Options, shape: Shape) -> Options:
    """Translate a node's window over rows of that shape to two dimensions. A flat one gets a height of 1."""
    dimensions = len(shape) - 1
    if dimensions not in (1, 2) or len(options["kernel_shape"]) != dimensions:
        refuse("it has a window over other than 1 or 2 dimensions")

    def height_and_width(sides: Sequence[int], default: int) -> tuple[int, ...]:
        return (default, default, *sides[:dimensions])[-2:]

    kernel = height_and_width(options["kernel_shape"], 1)
    stride = height_and_width(options.get("strides", []), 1)
    auto_pad = options.get("auto_pad", b"NOTSET")
    if auto_pad == b"NOTSET":
        padding = height_and_width(options.get("pads", []), 0)
    elif auto_pad == b"VALID":
        padding = (0, 0)
    else:
        axes = zip(height_and_width(shape[1:], 1), kernel, stride, strict=True)
        padding = tuple(_same_margin(auto_pad, *axis) for axis in axes)
    return {"kernel": kernel, "stride": stride, "padding": padding}


def _same_margin(auto_pad: bytes, side: int, kernel: int, stride: int) -> int:
    """Return the padding which, put at both ends of an axis, gives the windows of SAME_UPPER or SAME_LOWER."""
    places = math.ceil(side / stride)
    total = (places - 1) * stride + kernel - side
    margin = {b"SAME_UPPER": max(0, total) // 2, b"SAME_LOWER": (total + 1) // 2}[auto_pad]
    is_ambiguous = total < -1  # Runtimes differ on whether the windows then start within the values.
    if is_ambiguous or (side + 2 * margin - kernel) // stride + 1 != places:
        refuse(f"its auto_pad={auto_pad.decode()} pads unevenly here; use an odd kernel with a stride of 1, or VALID")
    return margin


def _reshaped(
    operator: str, options: Options, constants: list[np.ndarray], full_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Return a row's shape after a reshaping operator, which numpy works out on an array that takes no memory."""
    blank = np.broadcast_to(0, full_shape)
    if operator == "Flatten":
        after = blank.reshape(math.prod(full_shape[: options.get("axis", 1)]), -1).shape
    elif operator == "Reshape":
        sides = _shape_like(constants[0]).tolist()
        after = blank.reshape([side or full_shape[axis] for axis, side in enumerate(sides)]).shape
    elif operator == "Unsqueeze":
        after = np.expand_dims(blank, _axes(options, *constants)).shape
    else:
        axes = _axes(options, *constants) or tuple(np.flatnonzero(np.array(full_shape[1:]) == 1) + 1)
        after = np.squeeze(blank, axes).shape
    if after[:1] != full_shape[:1]:
        refuse(f"its {operator} mixes rows; keep the rows in the first dimension")
    return after[1:]
