"""The module that `symnet.compile` gives."""

import dataclasses
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn

from symnet.compiler.compiled import Compiled
from symnet.compiler.derivatives import derivative_formula, sparsity, variables_of
from symnet.compiler.environment.garbage_collection import collector_paused
from symnet.compiler.environment.precision import precision_locked
from symnet.compiler.lower.passes.tuning import new_tuned_unit
from symnet.compiler.runtime.arguments import call_with_self
from symnet.compiler.runtime.containers import Functions, Parameters
from symnet.compiler.runtime.requirements import with_checks
from symnet.compiler.targets.c.compiled_solvers import with_native_solvers
from symnet.compiler.targets.selection import BACKENDS, BuildError, Methods, fused_methods
from symnet.compiler.targets.torch.unit_calls import units_forward
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.numpy_function import NumpyFunction
from symnet.state import folded_graph, present_values, program_of, trained_ops
from symnet.summary import summary
from symnet.trained_ops.library import Library


class Net(nn.Module):
    """A compiled formula. Call it with its inputs by position, by name, or in one dict.

    >>> import symnet
    >>> net = symnet.compile("k*x^2/y", parameters={"k": 1.5})
    >>> net(2, y=3).item(), net.inputs
    (2.0, (x, y))
    """

    compiled: Compiled
    _dag: Any
    _methods: Methods

    def __init__(
        self,
        compiled: Compiled,
        units: Library,
        params: Parameters,
        functions: Functions,
        tuned: nn.ModuleDict | None = None,
        fusion: str | None = None,
    ) -> None:
        super().__init__()
        self.fusion = fusion
        self.units, self.params, self.functions = units, params, functions
        if tuned is None:
            tuned = nn.ModuleDict({name: new_tuned_unit(place, units) for name, place in compiled.tuned.items()})
        self.tuned = tuned
        self._build(compiled)
        self.register_load_state_dict_post_hook(_after_loading)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """The formula's value. A subclass that overrides this reaches the formula through `super().forward`."""
        return self._methods.forward(self, *inputs, **named)

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The inputs, in the order of the positional arguments."""
        return tuple(slot.leaf for slot in self.compiled.formula.inputs)

    @property
    def domain(self) -> str:
        """`"real"` or `"complex"`."""
        return "complex" if self.compiled.settings.is_complex else "real"

    @property
    def backend(self) -> str:
        """What runs a call: `"units"`, or for a fused module `"torch"` or `"native"`."""
        return self._backend

    @property
    def device(self) -> torch.device:
        """Where a call with no tensors among its inputs is computed."""
        return self.units["add"].device

    @property
    def dag(self) -> Any:
        """The units, sign nodes and plain functions, as a read-only networkx `MultiDiGraph`.

        >>> import symnet
        >>> sorted({kind for _, kind in symnet.compile("sin(x*y)").dag.nodes(data="kind")})
        ['input', 'sign', 'torch', 'unit']
        """
        from symnet.compiler.ir.unit_dag import to_networkx

        if self._dag is None:
            self._dag = to_networkx(self.compiled.formula, self.compiled.unit_graph, trained_ops(self))
        return self._dag

    @precision_locked()
    def to_sympy(self, *, evaluate: bool = True, substitute: bool = True) -> Any:
        """The formula as it stands now, after any training.

        With `substitute=False` the parameters stay symbols. With `evaluate=False`, and for a formula too deep
        for SymPy to simplify, the tree is left as it was written.

        >>> import symnet
        >>> symnet.compile("k*x^2", parameters={"k": 1.5}).to_sympy()
        1.5*x**2
        """
        return self.compiled.to_sympy(present_values(self, substitute=substitute), evaluate=evaluate)

    def unfreeze(self) -> Self:
        """Make the raw weights of the units in use parameters, from which each call computes their general formula.

        >>> import symnet
        >>> [name for name, _ in symnet.compile("x + y").unfreeze().named_parameters()]
        ['units.add.W_hat', 'units.add.M_hat']
        """
        if self.fusion:
            raise SymnetValueError("a fused module calls no units. Unfreeze the module that it was fused from")
        self._build(self.compiled.lowered_for(self.units, frozen=False))
        # Only those in use: DistributedDataParallel refuses parameters that get no gradient.
        for name in self.compiled.graph.library_units():
            if self.units[name].frozen:
                self.units[name].unfreeze()
        for op in trained_ops(self).values():
            op.unit.unfreeze()
        return self

    def freeze(self) -> Self:
        """Make the units' weights buffers again, and run the cheapest kernel for their present values.

        >>> import symnet
        >>> list(symnet.compile("x + y").unfreeze().freeze().parameters())
        []
        """
        self.units.freeze()
        for op in trained_ops(self).values():
            op.unit.freeze()
        self._build(self.compiled.lowered_for(self.units))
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
        units = self.units.snapshot()
        compiled = self.compiled if self.compiled.frozen else self.compiled.lowered_for(units)
        fused = _blank(_declared_class(self))
        Net.__init__(fused, compiled, units, self.params, self.functions, self.tuned, backend)
        _share_additions(self, fused)
        if _is_patched(self):
            fused.forward = self.forward  # type: ignore[method-assign]
        fused.training = self.training
        return fused

    def numpy(self) -> Callable[..., Any]:
        """The same call as a plain function: NumPy's arrays and numbers in, NumPy's out, with the live parameters.

        A frozen module of units is fused for it. With inputs `[t, [x, y]]` it is a right-hand side for `solve_ivp`.

        >>> import symnet
        >>> symnet.compile(["k*y", "-x"], ["t", ["x", "y"]], parameters={"k": 2.0}).numpy()(0, [1, 3])
        array([ 6., -1.])
        """
        net = self
        if self.compiled.frozen and self.backend != "native" and self.fusion in (None, "auto"):
            # However long the formula is: a solver makes many small calls, at which torch is slowest.
            try:
                net = self.fuse("native")
            except BuildError:
                net = self.fuse("torch")
        # A kernel can take the arrays directly only if `forward` does nothing else.
        is_plain = getattr(net.forward, "__func__", None) in (net._methods.forward, Net.forward)
        names = [slot.name for slot in net.compiled.formula.inputs]
        return NumpyFunction.of(net, names, net._methods.call_on_arrays if is_plain else None)

    def jacobian(self, wrt: Any = None) -> "Net":
        """A module for the same call that gives the first derivatives, with shape `(*batch, *result, n)`.

        `wrt` lists inputs or parameters, by symbol or name; by default all the inputs, with groups flattened.
        The module has this one's back end, and shares its parameters.

        >>> import symnet
        >>> symnet.compile(["x*y", "k*x^2"], parameters={"k": 1.5}).jacobian(["x", "k"])(2, 3).tolist()
        [[3.0, 0.0], [6.0, 4.0]]
        """
        return self._derivative(wrt, 1)

    def hessian(self, wrt: Any = None) -> "Net":
        """Like `jacobian`, for the second derivatives, with shape `(*batch, *result, n, n)`.

        >>> import symnet
        >>> symnet.compile("x^2*y").hessian()(2, 3).tolist()
        [[6.0, 4.0], [4.0, 0.0]]
        """
        return self._derivative(wrt, 2)

    def sparsity(self) -> Any:
        """A Boolean array in the shape of one row's result: False where the entry is 0 whatever the inputs are.

        >>> import symnet
        >>> symnet.compile(["x*y", "y^2"]).jacobian().sparsity().tolist()
        [[True, True], [False, True]]
        """
        return sparsity(self.compiled.formula.layout, self.compiled.formula.graph.outputs)

    @collector_paused()
    def _derivative(self, wrt: Any, order: int) -> "Net":
        own = self.compiled
        variables = variables_of(own.formula, wrt, [parameter.shape for parameter in self.params.values()])
        formula, settings = (
            derivative_formula(own, variables, order),
            dataclasses.replace(own.settings, tuned=False, is_derivative=True),
        )
        units = self.units.snapshot() if own.frozen else self.units
        compiled = Compiled.from_formula(formula, settings, units, exact=own.exact, frozen=own.frozen)
        return Net(compiled, units, self.params, self.functions, self.tuned, self.fusion)

    @collector_paused()
    def _build(self, compiled: Compiled) -> None:
        self.compiled, self._dag = compiled, None
        if self.fusion:
            methods, self._backend = fused_methods(program_of(self, folded_graph(self)), self.fusion)
        else:
            forward = units_forward(program_of(self, compiled.graph), self.units, frozen=compiled.frozen)
            if compiled.exact and not self.functions and "subroutine" in compiled.graph.ops:
                own = weakref.proxy(self)
                # To list only the units that a solver calls, it would have to be lowered now.
                names = list(self.units)
                forward = with_native_solvers(forward, lambda: program_of(own, folded_graph(own)), self.units, names)
            methods, self._backend = Methods(forward), "units"
        if checked := with_checks(methods.forward, compiled.formula, is_complex=compiled.settings.is_complex):
            methods = Methods(checked)
        self._methods = methods
        if _declared_class(self) is Net:
            # A class of its own, as torch.fx does it: torch.compile allows each `forward` only a few variants.
            members = {"forward": methods.forward, "_generated_forward": True, "__module__": __name__}
            if any(slot.name == "self" for slot in compiled.formula.inputs):
                members["__call__"] = call_with_self
            elif methods.call:
                members["__call__"] = methods.call
            self.__class__ = type("Net", (Net,), members)
        else:
            # A wrapper such as FSDP derives its class from the generated one, whose `forward` is now out of date.
            for base in filter(_is_generated, type(self).__mro__):
                base.forward = Net.forward  # type: ignore[attr-defined]

    def __prepare_scriptable__(self) -> NoReturn:
        raise SymnetTypeError("torch.jit.script cannot read a generated forward. Use torch.export or torch.jit.trace")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (_declared_class(self),), self.__getstate__() | {"_dag": None, "_methods": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Where this module was fused may have had a C compiler that is missing here.
        self.fusion = "auto" if self.fusion == "native" else self.fusion
        self._build(self.compiled)

    def __repr__(self) -> str:
        return summary(self)

    def _repr_svg_(self) -> str | None:
        from symnet.inspection.draw.graphviz import svg

        return svg(self)


def _blank(cls: type[Net] = Net) -> Net:
    return cls.__new__(cls)


def _is_generated(cls: type) -> bool:
    return "_generated_forward" in vars(cls)


def _declared_class(net: Net) -> type[Net]:
    """`Net`, or the user's subclass of it."""
    return Net if _is_generated(type(net)) else type(net)


def _is_patched(net: Net) -> bool:
    """Whether `forward` was replaced, on the module or on its generated class."""
    declared = net._methods.forward if _is_generated(type(net)) else type(net).forward
    return bool(net.forward != types.MethodType(declared, net))


def _share_additions(source: Net, target: Net) -> None:
    """Give `target` the attributes, submodules, parameters and buffers that a subclass has added to `source`."""
    if _declared_class(source) is Net:
        return
    for name, value in vars(source).items():
        if name in ("_modules", "_parameters", "_buffers"):
            vars(target)[name] = value | vars(target)[name]
        elif name == "_non_persistent_buffers_set":
            vars(target)[name] = set(value)
        elif name != "forward":
            vars(target).setdefault(name, value)


def _after_loading(net: Net, _incompatible_keys: object) -> None:
    compiled = net.compiled
    if net.fusion or (compiled.frozen and net.units.exact) != compiled.exact:
        net._build(compiled.lowered_for(net.units))
