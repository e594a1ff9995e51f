"""The module that `symnet.compile` gives."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import sympy
import torch
from torch import Tensor, nn

from symnet.compiler.backends.forward import Program, build_forward, build_trace
from symnet.compiler.backends.selection import BACKENDS, fused_forward
from symnet.compiler.collector import collector_paused
from symnet.compiler.formula import Formula
from symnet.compiler.frontend.exporter import Values, arrange, export_nodes, number
from symnet.compiler.graph import Graph, Node, Number, as_float
from symnet.compiler.passes.folding import fold_weights
from symnet.compiler.passes.sign_propagation import insert_signs
from symnet.compiler.passes.tuning import new_tuned_unit, tune
from symnet.compiler.pipeline import Lowered, Settings, lower
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.members import Functions, Parameters
from symnet.summary import summary
from symnet.trained_ops.library import Library
from symnet.trained_ops.trained_op import TrainedOp

# Made again from the formula, never copied or pickled.
_DERIVED = ("_lowered", "_unit_graph", "_dag")


class Net(nn.Module):
    """A compiled formula. Call it with its inputs by position, by name, or in one dict.

    >>> import symnet
    >>> net = symnet.compile("k*x^2/y", parameters={"k": 1.5})
    >>> net(2, y=3).item(), net.inputs
    (2.0, (x, y))
    """

    _dag: Any

    def __init__(
        self,
        formula: Formula,
        settings: Settings,
        library: Library,
        parameters: Sequence[Tensor],
        functions: Sequence[Callable[..., Any]],
        *,
        exact: bool,
    ) -> None:
        super().__init__()
        self._formula = formula
        self._settings = settings
        # Whether the graph was made for exact units. Unfrozen ones may change at any time, and never count as exact.
        self._exact = exact
        self._frozen = True
        # The back end that `fuse` was asked for; None for the module of units.
        self._fusion: str | None = None
        self.units = library
        self.params = Parameters({s.name: nn.Parameter(v) for s, v in zip(formula.parameters, parameters, strict=True)})
        self.functions = Functions({",".join(s.names): f for s, f in zip(formula.functions, functions, strict=True)})
        self._lower()
        self.tuned = nn.ModuleDict(
            {name: new_tuned_unit(place, library) for name, place in self._lowered.tuned.items()}
        )
        self._build()
        self.register_load_state_dict_post_hook(_after_loading)

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The inputs, in the order of the positional arguments."""
        return tuple(slot.leaf for slot in self._formula.inputs)

    @property
    def domain(self) -> str:
        """`"real"` or `"complex"`."""
        return "complex" if self._settings.is_complex else "real"

    @property
    def backend(self) -> str:
        """What runs a call: `"units"`, or for a fused module `"torch"` or `"native"`."""
        return self._backend

    @property
    def device(self) -> torch.device:
        """Where a call with no tensors among its inputs is computed."""
        return self.units["add"].layer_list()[0].W_hat.device

    @property
    def dag(self) -> Any:
        """The units, sign nodes and plain functions, as a read-only networkx `MultiDiGraph`.

        >>> import symnet
        >>> sorted({kind for _, kind in symnet.compile("sin(x*y)").dag.nodes(data="kind")})
        ['input', 'sign', 'torch', 'unit']
        """
        from symnet.compiler.dag import to_networkx

        if self._dag is None:
            self._dag = to_networkx(self._formula, self._graph(), self._trained_ops())
        return self._dag

    def to_sympy(self, *, evaluate: bool = True, substitute: bool = True) -> Any:
        """The formula as it stands now, after any training.

        With `substitute=False` the parameters stay symbols. With `evaluate=False`, and for a formula too deep
        for SymPy to simplify, the tree is left as it was written.

        >>> import symnet
        >>> symnet.compile("k*x^2", parameters={"k": 1.5}).to_sympy()
        1.5*x**2
        """
        return self._export(self._values(substitute=substitute), evaluate=evaluate)

    def _export(self, values: Values, *, evaluate: bool = True) -> Any:
        graph = self._formula.graph
        if self._settings.tuned:
            graph, _ = tune(graph, is_complex=self._settings.is_complex)
        expressions = export_nodes(self._formula, graph, values, evaluate=evaluate)
        return arrange(self._formula.layout, [expressions[output] for output in graph.outputs])

    def unfreeze(self) -> Self:
        """Make the raw weights of the units in use parameters, from which each call computes their general formula.

        >>> import symnet
        >>> [name for name, _ in symnet.compile("x + y").unfreeze().named_parameters()]
        ['units.add.W_hat', 'units.add.M_hat']
        """
        if self._fusion:
            raise SymnetValueError("a fused module calls no units. Unfreeze the module that it was fused from")
        self._frozen = self._exact = False
        self._refresh()
        return self

    def freeze(self) -> Self:
        """Make the units' weights buffers again, and run the cheapest kernel for their present values.

        >>> import symnet
        >>> list(symnet.compile("x + y").unfreeze().freeze().parameters())
        []
        """
        self._frozen = True
        self.units.freeze()
        for op in self._trained_ops().values():
            op.unit.freeze()
        self._exact = self.units.exact
        self._refresh()
        return self

    def fuse(self, backend: str = "auto") -> "Net":
        """A module for the same call, with the units' trained weights folded into ordinary kernels.

        `backend` is `"torch"` for straight-line tensor code, `"native"` for a compiled CPU kernel, or `"auto"`
        for the fastest that can run. Parameters are shared with this module; the library's weights are a snapshot.

        >>> import symnet
        >>> symnet.compile("x*y + 1").fuse("torch")(6, 7).item()
        43.0
        """
        if backend not in BACKENDS:
            raise SymnetValueError(f"there is no back end {backend!r}. Choose from {', '.join(map(repr, BACKENDS))}")
        fused = _blank()
        nn.Module.__init__(fused)
        fused._formula, fused._settings = self._formula, self._settings
        fused._frozen, fused._fusion, fused.training = True, backend, self.training
        fused.units = self.units.snapshot()
        fused._exact = self._exact if self._frozen else fused.units.exact
        fused.params, fused.functions, fused.tuned = self.params, self.functions, self.tuned
        fused._lower(self._lowered if self._frozen else None)
        fused._build()
        fused.register_load_state_dict_post_hook(_after_loading)
        return fused

    @collector_paused()
    def _lower(self, lowered: Lowered | None = None) -> None:
        self._lowered = lowered or lower(
            self._formula, self._settings, self.units, exact=self._exact, live_units=not self._frozen
        )
        self._unit_graph: Graph | None = None
        self._dag = None

    def _graph(self) -> Graph:
        """The graph that `dag` shows."""
        if self._unit_graph is None:
            self._unit_graph = insert_signs(self._lowered.graph)
        return self._unit_graph

    def _program(self, graph: Graph) -> Program:
        keys = self.params.attribute_names(), self.functions.attribute_names()
        has_weights = bool(self.params or self.functions or self.tuned) or not self._frozen
        return Program(self._formula, graph, self._settings.is_complex, *keys, has_weights)

    @collector_paused()
    def _build(self) -> None:
        if self._fusion:
            trained_ops = {} if self._settings.is_complex else self._trained_ops()
            readouts = {slot: op.read_out() for slot, op in trained_ops.items()}
            program = self._program(fold_weights(self._lowered.graph, self.units, readouts))
            forward, self._backend = fused_forward(program, self._fusion)
        else:
            forward, self._backend = build_forward(self._program(self._graph())), "units"
        # A class of its own, as torch.fx does it: torch.compile allows each `forward` only a few variants.
        self.__class__ = type("Net", (Net,), {"forward": forward, "__module__": __name__})

    def _refresh(self) -> None:
        self._lower()
        self._build()
        if not self._frozen:
            # Only those in use: DistributedDataParallel refuses parameters that get no gradient.
            for node in self._lowered.graph.ordered():
                if node.op == "unit" and not node.attr.tuned and self.units[node.attr.name].frozen:
                    self.units[node.attr.name].unfreeze()
            for op in self._trained_ops().values():
                op.unit.unfreeze()

    def _trained_ops(self) -> dict[int, TrainedOp]:
        return {slot: op for slot, op in enumerate(self.functions.values()) if isinstance(op, TrainedOp)}

    def _values(self, *, substitute: bool = True) -> Values:
        parameters = {}
        for slot, parameter in enumerate(self.params.values() if substitute and self.device.type != "meta" else ()):
            entries = [number(entry) for entry in parameter.detach().flatten().tolist()]
            if parameter.ndim == len(self._formula.parameters[slot].shape):
                parameters[slot] = sympy.Array(entries, parameter.shape) if parameter.ndim else entries[0]
        weights: dict[str, list[Number]] = {}
        for name, place in self._lowered.tuned.items():
            if self.device.type == "meta":
                weights[name] = list(place.written)
                continue
            # A weight that has not moved is still the exact number that was written.
            now = zip(self.tuned[name].weights().tolist(), place.written, strict=True)  # type: ignore[operator]
            weights[name] = [written if weight == as_float(written) else weight for weight, written in now]
        return Values(parameters, weights)

    def _trace(self, /, *args: Any, **kwargs: Any) -> tuple[tuple[int, ...], dict[Node, Any]]:
        """The batch shape of a call, and the value of each node of `_graph()`."""
        batch, values = build_trace(self._program(self._graph()))(self, *args, **kwargs)
        return batch, dict(zip(self._graph().ordered(), values, strict=True))

    def __prepare_scriptable__(self) -> NoReturn:
        raise SymnetTypeError("torch.jit.script cannot read a generated forward. Use torch.export or torch.jit.trace")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        return _blank, (), {name: value for name, value in state.items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Where this module was fused may have had a C compiler that is missing here.
        self._fusion = "auto" if self._fusion == "native" else self._fusion
        self._lower()
        self._build()

    def __repr__(self) -> str:
        return summary(self)

    def _repr_svg_(self) -> str:
        from symnet.inspection.drawing import svg

        return svg(self)


def _blank() -> Net:
    return Net.__new__(Net)


def _after_loading(net: Net, _incompatible_keys: object) -> None:
    exact = net._frozen and net.units.exact
    if net._fusion or exact != net._exact:
        net._exact = exact
        net._refresh()
