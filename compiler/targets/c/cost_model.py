"""For "auto": the few large calls on which the torch code does much less work than a kernel.

A kernel computes every step for every row. torch computes `f(x)` of `f(x) * g(y)` only as often as x has entries,
walks a transposed tensor in memory's order, and has vector forms of functions for which the C library may have none.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from .kernel import Kernel
from .templates import COST_OF_SPECIAL_FUNCTION

# In the unit of `VectorForm.cost`, per row: torch's pass through memory for each step, the most that any of its
# functions is taken to cost, and a kernel's read that misses the cache. Then torch's fixed cost for each step.
_MEMORY, _DEAREST_FUNCTION, _MISS, _DISPATCH = 15, 100, 100, 50_000
# From this many entries apart, the rows of a block no longer share pages.
_FAR_STRIDE = 64
# These are rough figures, so the kernel keeps all but the clear cases.
_MARGIN = 2


class CostModel:
    """Says whether a kernel should take a large call."""

    def __init__(self, kernel: Kernel) -> None:
        self._ranks = [len(port.shape) for port in kernel.routine.operands]
        self._kernel_cost, self._steps = kernel.cost, len(kernel.step_costs)
        # By the batched operands that the steps depend on, a bit for each.
        self._torch_costs: Counter[int] = Counter()
        for sources, cost in kernel.step_costs:
            # SciPy's special functions are no faster than a kernel's.
            is_special = cost >= COST_OF_SPECIAL_FUNCTION
            self._torch_costs[sources] += _MEMORY + (cost if is_special else min(cost, _DEAREST_FUNCTION))
        self._decide = functools.lru_cache(64)(self._is_cheaper)

    def __call__(self, *operands: Tensor | float) -> bool:
        return self._decide(*[(x.shape, x.stride()) if isinstance(x, Tensor) else ((), ()) for x in operands])

    def _is_cheaper(self, *layouts: tuple[Sequence[int], Sequence[int]]) -> bool:
        # For each operand, the size and stride of each batch axis that is not broadcast, by its place from the end.
        axes = [
            {len(shape) - rank - i: (shape[i], strides[i]) for i in range(len(shape) - rank) if shape[i] > 1}
            for (shape, strides), rank in zip(layouts, self._ranks, strict=True)
        ]

        def rows(sources: int) -> int:
            chosen = (own for port, own in enumerate(axes) if sources >> port & 1)
            return math.prod({place: size for own in chosen for place, (size, _) in own.items()}.values())

        transposed = sum(
            own[min(own)][1] > max(_FAR_STRIDE, min(stride for _, stride in own.values())) for own in axes if own
        )
        in_torch = _DISPATCH * self._steps + sum(rows(sources) * cost for sources, cost in self._torch_costs.items())
        return rows(-1) * (self._kernel_cost + _MISS * transposed) <= _MARGIN * (in_torch + rows(-1) * _MEMORY)
