"""`symnet.why_nan`."""

from typing import Any

import numpy as np
import torch

from symnet.compiler.ir.record import OPERATORS
from symnet.state import ModuleState, require_net, trace


def why_nan(net: ModuleState, /, *args: Any, **kwargs: Any) -> Any:
    """Why a solver gave NaN in the call `net(*args, **kwargs)`: an array of texts in the batch's shape.

    The text is empty in a row where no solver fails. A call with one row and no batch axes gives a plain string.

    >>> import symnet, sympy
    >>> k, n = sympy.symbols("k n")
    >>> symnet.why_nan(symnet.compile(sympy.Sum(k, (k, 1, n))), [3, 2.5]).tolist()
    ['', 'Sum: its limits are not a whole number apart']
    """
    require_net(net, "why_nan")
    with torch.no_grad():
        batch, values = trace(net, *args, **kwargs)
    outputs = [values[output] for output in net.compiled.unit_graph.outputs]
    batch = torch.broadcast_shapes(batch, *(output.shape for output in outputs))
    reasons = np.full(batch, "", dtype=object)
    # Backwards, so that the first to fail has the last word: those that use its NaN fail too.
    for node in reversed(values):
        if node.op == "subroutine":
            status = values[node][-1].expand(batch).cpu().numpy()
            for number, failure in enumerate(OPERATORS[node.attr.op].failures, 1):
                reasons[status == number] = f"{node.attr.op}: {failure}"
    # A solver may fail in a branch that is not taken.
    is_nan = torch.stack([output.isnan().expand(batch) for output in outputs]).any(0) if outputs else torch.zeros(batch)
    reasons[~is_nan.bool().cpu().numpy()] = ""
    return reasons if batch else reasons.item()
