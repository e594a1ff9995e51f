"""What makes a short kernel with elementary functions faster, and would only lengthen the build of a long one."""

import re

from ...ir.body import every_node
from ...ir.graph import Graph
from ...ir.record import OPERATORS
from ...operators.c import SPECIAL_FUNCTIONS

# Each has a branch for rare arguments. vector_math.h has the test and the usual path, as `is_near_f` and `near_f`.
_BRANCHING = ("exp", "expm1", "log", "sin", "cos")
_CALL = re.compile(rf"v_({'|'.join(_BRANCHING)}) \((\w+)\)")
_ELEMENTARY = (*_BRANCHING, "tanh", "hypot", "hypot3")
_MOST_INLINED_CALLS, _MOST_OPTIMISED_STEPS, _MOST_PAIRED_STEPS = 6, 500, 80
# gcc's second level saves 10 to 30% of the time that calls take.
_OPTIMISED = """#ifndef __clang__
#pragma GCC optimize("O2", "fp-contract=off", "no-strict-aliasing", "no-math-errno"{})
#endif
"""
# One vector mostly waits for its own results. With no branch between two, the compiler takes their steps in turn.
_IN_PAIRS = """INLINE void unchecked(Unaligned *restrict const *restrict c, V *restrict s, long i, M *is_near) {{
{body}}}
APART long in_pairs(long long vectors, Unaligned *restrict const *restrict c, V *restrict s) {{
long i = 0;
for (M is_near = (M){{0}} - 1; i + 1 < vectors; i += 2) {{
unchecked(c, s, i, &is_near), unchecked(c, s, i + 1, &is_near);
if (!all(is_near)) break;
}}
return i;
}}"""


class Tuning:
    """For a kernel's graph of steps. `body` is the code for one vector of rows, if that is a single function.

    `opening` comes first in the source, and `functions` before the kernel. `start` is a statement that computes the
    rows up to the first with a rare argument, and moves `i` past them.
    """

    def __init__(self, graph: Graph, body: str | None, *, has_calls: bool) -> None:
        ops = [node.op for node in every_node(graph) if node.args]
        is_inlined = body is not None and sum(op in _ELEMENTARY for op in ops) <= _MOST_INLINED_CALLS
        is_optimised = has_calls and len(ops) <= _MOST_OPTIMISED_STEPS and "loop" not in ops
        unchecked, calls = _CALL.subn(r"(*is_near &= is_near_\1(\2), near_\1(\2))", body or "")
        is_paired = bool(calls) and is_inlined and is_optimised and len(ops) <= _MOST_PAIRED_STEPS
        is_paired = is_paired and not any(map(_needs_right_arguments, ops))
        self.opening = _OPTIMISED.format(', "schedule-insns", "sched-pressure"' * is_paired) * is_optimised
        self.opening += f"#define ELEMENTARY {'INLINE' if is_inlined else 'APART'}"
        self.functions = [_IN_PAIRS.format(body=unchecked)] * is_paired
        self.start = "i = in_pairs(vectors, c, s);" * is_paired


def _needs_right_arguments(op: str) -> bool:
    """A special function or a step with no template, such as a gather, must not be given an unchecked value."""
    template = OPERATORS[op].c
    return template is None or (op not in _ELEMENTARY and bool(SPECIAL_FUNCTIONS.needed_by(template)))
