"""Building a graph of computation and transfers."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hetra import _core
from hetra._checks import require_callable, to_integer, wrong_type
from hetra._core import Device, Tensor
from hetra.dag._compiled import CompiledGraph, Failures

if TYPE_CHECKING:
    from hetra.comm import Group

_Shape = int | Sequence[int]
_MAX_NAME_BYTES = 63


class _Role(enum.IntEnum):  # hetra_value_role
    INPUT = 1
    OUTPUT = 2
    INTERMEDIATE = 3


class _Kind(enum.IntEnum):  # hetra_node_kind
    FUNCTION = 1
    COPY = 2
    ADD_RMS_NORM = 3
    ALL_REDUCE = 16
    ALL_REDUCE_NORM = 17
    ALL_GATHER = 18
    BROADCAST = 19
    BARRIER = 20
    SEND = 21
    RECEIVE = 22


class Spec:
    """The shape and dtype of a value."""

    __module__ = "hetra.dag"

    def __init__(self, shape: _Shape, dtype: Any = "float32") -> None:
        sizes = shape if isinstance(shape, Sequence) else [shape]
        self.shape = tuple(to_integer(size, "shape") for size in sizes)
        self.dtype = _core.empty(0, dtype, "cpu").dtype

    def __repr__(self) -> str:
        return f"<hetra.dag.{type(self).__name__}: {self.dtype}{list(self.shape)}>"


class Value(Spec):
    """A tensor in a graph. `node` writes it, unless it is an input or a constant."""

    __module__ = "hetra.dag"

    def __init__(self, spec: Spec, name: str, node: Node | None = None) -> None:
        self.shape, self.dtype = spec.shape, spec.dtype
        self.name = name
        self.node = node


class Node:
    """A step of a graph, for Graph.add_dependency."""

    __module__ = "hetra.dag"

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<hetra.dag.Node {self.name!r}>"


class _Step(NamedTuple):
    kind: _Kind
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    peer: int = 0
    tag: int = 0
    eps: float = 0
    weight_bias: float = 0
    fn: Callable[..., object] | None = None


class Graph:
    """This rank's part of a DAG, whose transfers run beside the computation that is independent.

    Each method adds a node and returns what it writes, or the node if that is nothing. A rank's nth
    collective meets the others' nth, and its nth send with a peer and tag meets that peer's nth
    such receive. Functions get Hetra's tensors, or `convert` of each, such as numpy.from_dlpack.
    """

    __module__ = "hetra.dag"

    def __init__(
        self,
        group: Group | None = None,
        device: Any = None,
        *,
        convert: Callable[[Tensor], Any] | None = None,
    ) -> None:
        if group is not None and not isinstance(group, _core.Group):
            raise wrong_type("group", "a hetra.comm.Group", group)
        if convert is not None:
            require_callable(convert, "convert")
        self.group = group
        self.device = _core.current_device() if device is None else Device(device)
        self._convert = convert
        self._inputs: list[Value] = []
        self._parameters: list[tuple[str, Any]] = []
        self._values: dict[Value, Tensor | None] = {}  # a constant has a tensor
        self._steps: dict[Node, _Step] = {}
        self._dependencies: list[tuple[Node, Node]] = []

    # ---- Values

    def input(self, shape: _Shape, dtype: Any = "float32", *, name: str | None = None) -> Value:
        """A value that each run supplies, in the order of these calls."""
        value = Value(Spec(shape, dtype), _name(name, f"input {len(self._inputs)}"))
        self._inputs.append(value)
        self._values[value] = None
        return value

    def constant(self, tensor: Any, *, name: str | None = None) -> Value:
        """Memory that every run reads, such as a weight. It is kept, not copied."""
        own = _core.from_dlpack(tensor)
        value = Value(Spec(own.shape, own.dtype), _name(name, f"constant {len(self._values)}"))
        self._values[value] = own
        if getattr(tensor, "requires_grad", False):
            self._parameters.append((value.name, tensor))
        return value

    # ---- Computation

    def call(
        self,
        fn: Callable[..., object],
        /,
        *inputs: Value,
        out: Spec | Sequence[Spec] = (),
        name: str | None = None,
    ) -> Any:
        """Calls fn(*inputs, *outputs), which is to write the outputs and return None or them.

        `out` is a Spec, or a Value to be like, or a sequence of those. The function runs on any
        thread, with the node's stream current, and never beside another of the graph's.
        """
        require_callable(fn)
        specs = out if isinstance(out, list | tuple) else [out]
        if not all(isinstance(spec, Spec) for spec in specs):
            raise TypeError("out must be a Spec or a Value, or a sequence of them")
        if name is None:
            name = ascii(getattr(fn, "__name__", "function"))[1:-1][:_MAX_NAME_BYTES]
        node, outputs = self._add(_Kind.FUNCTION, name, self._own(*inputs), specs, fn=fn)
        return outputs[0] if isinstance(out, Spec) else outputs or node

    def copy(self, input: Value, dtype: Any = None, *, name: str | None = None) -> Value:
        """A copy, which may have another floating dtype."""
        self._own(input)
        spec = Spec(input.shape, input.dtype if dtype is None else dtype)
        return self._add(_Kind.COPY, name, [input], [spec])[1][0]

    def add_rms_norm(
        self,
        input: Value,
        residual_in: Value | None,
        gamma: Value,
        eps: float = 1e-6,
        *,
        weight_bias: float = 0.0,
        all_reduce: bool = False,
        name: str | None = None,
    ) -> tuple[Value, Value]:
        """(norm_out, residual_out). With `all_reduce` the input is first summed over the ranks."""
        self._own(input, gamma, input if residual_in is None else residual_in)
        kind = _Kind.ALL_REDUCE_NORM if all_reduce else _Kind.ADD_RMS_NORM
        options = {"eps": float(eps), "weight_bias": float(weight_bias)}
        inputs = [input, gamma, residual_in]
        norm, total = self._add(kind, name, inputs, [input, input], **options)[1]
        return norm, total

    # ---- Transfers

    def all_reduce(self, input: Value, *, name: str | None = None) -> Value:
        """The sum over the ranks."""
        return self._add(_Kind.ALL_REDUCE, name, self._own(input), [input])[1][0]

    def all_gather(self, input: Value, *, name: str | None = None) -> Value:
        """The ranks' inputs, along a new first dimension."""
        self._own(input)
        spec = Spec((self.group.size if self.group else 1, *input.shape), input.dtype)
        return self._add(_Kind.ALL_GATHER, name, [input], [spec])[1][0]

    def broadcast(self, input: Spec, root: int = 0, *, name: str | None = None) -> Value:
        """The root's input. The other ranks need only give a Spec."""
        is_root = self.group is not None and self.group.rank == root
        inputs = self._own(input) if is_root or not isinstance(input, Spec) else []
        return self._add(_Kind.BROADCAST, name, inputs, [input], peer=root)[1][0]

    def barrier(self, *, name: str | None = None) -> Node:
        """Finishes once every rank has reached it."""
        return self._add(_Kind.BARRIER, name, [], [])[0]

    def send(
        self, input: Value, destination: int, tag: int = 0, *, name: str | None = None
    ) -> Node:
        """A message to another rank."""
        return self._add(_Kind.SEND, name, self._own(input), [], peer=destination, tag=tag)[0]

    def receive(
        self, shape: _Shape, dtype: Any, source: int, tag: int = 0, *, name: str | None = None
    ) -> Value:
        """A message from another rank."""
        return self._add(_Kind.RECEIVE, name, [], [Spec(shape, dtype)], peer=source, tag=tag)[1][0]

    # ---- Order, and compiling

    def add_dependency(self, before: Node | Value, after: Node | Value) -> None:
        """Orders two nodes that share no value. A value stands for the node that writes it."""
        self._dependencies.append((self._node_of("before", before), self._node_of("after", after)))

    def compile(
        self, *outputs: Value, max_in_flight: int = 4, overlap: bool = True
    ) -> CompiledGraph:
        """Every rank of the group calls it. Each run gives these values.

        Up to `max_in_flight` runs can be unfinished. Without `overlap` nodes run one at a time.
        """
        written = dict.fromkeys(value for value in self._own(*outputs) if value.node)
        if len(written) < len(outputs):
            raise ValueError("outputs must be distinct values that nodes write; copy() the others")
        if to_integer(max_in_flight, "max_in_flight") < 1:
            raise ValueError(f"max_in_flight is {max_in_flight}; it must be at least 1")
        roles = dict.fromkeys(self._inputs, _Role.INPUT) | dict.fromkeys(written, _Role.OUTPUT)
        roles |= {value: _Role.INTERMEDIATE for value in self._values if value not in roles}
        values = [(v.name, role, v.dtype, v.shape, self._values[v]) for v, role in roles.items()]
        numbers = {value: number for number, value in enumerate([None, *roles])}
        failures = Failures(max_in_flight * len(self._steps))
        nodes = [
            (
                node.name,
                step.kind,
                [numbers[value] for value in step.inputs],
                [numbers[value] for value in step.outputs],
                *(step.peer, step.tag, step.eps, step.weight_bias),
                None
                if step.fn is None
                else failures.guard(step.fn, len(step.inputs), self._convert),
            )
            for node, step in self._steps.items()
        ]
        places = {node: place for place, node in enumerate(self._steps)}
        edges = [(places[before], places[after]) for before, after in self._dependencies]
        described = tuple(values), tuple(nodes), tuple(edges)
        graph = CompiledGraph._compile(self.device, self.group, *described, max_in_flight, overlap)
        graph._device, graph._failures = self.device, failures
        graph._inputs, graph._outputs = [value.name for value in self._inputs], outputs
        graph._parameters = tuple(self._parameters)
        graph._latest = deque(maxlen=max_in_flight)
        return graph

    def _own(self, *values: Spec) -> list[Value]:
        own = [value for value in values if isinstance(value, Value)]
        if len(own) < len(values):
            raise TypeError(
                "a node takes the graph's values: those of input(), constant() and nodes"
            )
        for value in own:
            if value not in self._values:
                raise ValueError(f"{value.name!r} is another graph's value")
        return own

    def _node_of(self, name: str, given: Node | Value) -> Node:
        node = given.node if isinstance(given, Value) else given
        if not isinstance(node, Node) or node not in self._steps:
            raise ValueError(
                f"{name} must be one of this graph's nodes, or a value that one writes"
            )
        return node

    def _add(
        self,
        kind: _Kind,
        name: str | None,
        inputs: Sequence[Value | None],
        specs: Sequence[Any],
        **options: Any,
    ) -> tuple[Node, tuple[Value, ...]]:
        node = Node(_name(name, f"{kind.name.lower()} {len(self._steps)}"))
        stem = node.name.encode()[: _MAX_NAME_BYTES - 3].decode(errors="ignore")
        outputs = tuple(Value(spec, f"{stem}[{i}]", node) for i, spec in enumerate(specs))
        self._steps[node] = _Step(kind, inputs, outputs, **options)
        self._values.update(dict.fromkeys(outputs))
        return node, outputs


def _name(given: str | None, default: str) -> str:
    if not isinstance(given, str | None):
        raise wrong_type("name", "a string", given)
    return default if given is None else given
