"""A compiled module seen as a function of scalar columns, which is how the oracle sees its formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symnet.compiler.frontend.naming import name_of
from symnet.errors import UnsupportedError
from symnet.inspection.oracle import Oracle
from symnet.module import Net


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
        """The oracle for the formula as it was written, with the present values of what can be trained."""
        expr = self.net.to_sympy(evaluate=False) if expr is None else expr
        return Oracle(expr, self.leaves, domain=self.net.domain, dtype=dtype, gradients=gradients)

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
