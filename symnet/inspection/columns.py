"""A compiled module seen as a function of scalar columns, which is how the oracle sees its formula."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from symnet.compiler.compiled import Compiled
from symnet.compiler.frontend.importer import SYMPY_FAILURES
from symnet.compiler.frontend.naming import name_of
from symnet.errors import UnsupportedError
from symnet.inspection.oracle import Oracle
from symnet.inspection.source import definitions_of, parameter_values, scalars_of, why_no_source
from symnet.module import Net


class Basis(NamedTuple):
    """Which formula a module is compared with, and for `"module"`, its own, why not the source."""

    kind: Literal["source", "expr", "module"]
    reason: str = ""


def computes_as_written(compiled: Compiled) -> bool:
    """Whether its options ask for plain floating point and plain autograd, with no row redone."""
    return not (compiled.settings.rewrite and compiled.exact)


class ColumnFunction:
    """`leaves` has each scalar input, and each element of an input with axes of its own."""

    def __init__(self, net: Net) -> None:
        for slot, value in zip(net.compiled.formula.parameters, net.params.values(), strict=True):
            if value.ndim > len(slot.shape):
                raise UnsupportedError(
                    f"the parameter {slot.name!r} has batch axes of its own, so there is no single formula to check. "
                    "Compile it with one value, or as an input"
                )
        self.net = net
        self.slots = net.compiled.formula.inputs
        self.owners = [slot for slot in self.slots for _ in np.ndindex(slot.shape)]
        self.leaves = [slot.element(index) for slot in self.slots for index in np.ndindex(slot.shape)]
        self.names = [name_of(leaf) for leaf in self.leaves]

    def oracle(self, dtype: torch.dtype, *, gradients: bool, expr: Any = None) -> Oracle:
        """The oracle for `expr`, or else for the module's own formula, with the parameters' present values."""
        if expr is None:
            formula, definitions = self.net.to_sympy(evaluate=False, substitute=False), {}
        else:
            definitions = definitions_of(self.net)
            formula = scalars_of(expr, definitions, self.leaves)
        return Oracle(
            formula,
            self.leaves,
            domain=self.net.domain,
            dtype=dtype,
            gradients=gradients,
            constants=parameter_values(self.net),
            definitions=definitions,
            as_written=computes_as_written(self.net.compiled),
        )

    def best_oracle(self, dtype: torch.dtype, *, gradients: bool) -> tuple[Oracle, Basis]:
        """That of the source if it will serve, since a fault in the front end is in the module's own formula too."""
        reason = why_no_source(self.net)
        if not reason and (source := self.net.compiled.source):
            try:
                return self.oracle(dtype, gradients=gradients, expr=source.expr), Basis("source")
            except (UnsupportedError, *SYMPY_FAILURES):
                reason = "the source holds something that only the front end can write out"
        return self.oracle(dtype, gradients=gradients), Basis("module", reason or "")

    def arguments(self, columns: Sequence[Tensor]) -> list[Tensor]:
        """The module's positional arguments, from a column for each leaf."""
        arguments = []
        for slot in self.slots:
            own = [column for column, owner in zip(columns, self.owners, strict=True) if owner is slot]
            arguments.append(
                (torch.stack(own, -1).unflatten(-1, slot.shape) if slot.shape else own[0]).to(self.net.device)
            )
        return arguments

    def columns(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The reverse of `arguments`."""
        pairs = zip(arguments, self.slots, strict=True)
        return [argument[(..., *index)] for argument, slot in pairs for index in np.ndindex(slot.shape)]

    def __call__(self, *columns: Tensor) -> Any:
        return self.net(*self.arguments(columns))
