"""One run of the oracle's steps at one point, in one floating-point format."""

import operator
from collections.abc import Sequence

import sympy as sp
from mpmath import mp

from symnet.inspection.oracle.error_bounds import (
    FALSE,
    NAN,
    TRUE,
    Arithmetic,
    Estimate,
    Kernel,
    NoBound,
    Number,
    Reason,
    compare,
    exactly,
)
from symnet.inspection.oracle.functions import Function, stated_accuracy, to_mpmath
from symnet.inspection.oracle.steps import Kind, Step

Outcome = Estimate | Reason

_SIGNS = [Step(Kind.CONSTANT, (), sp.Integer(sign)) for sign in (1, -1)]
_RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Evaluation:
    """The outcome of each step, and for a selection the operand that it took (None at a tie)."""

    def __init__(self, steps: Sequence[Step], point: Sequence[Number], arithmetic: Arithmetic) -> None:
        self._steps = steps
        self.arithmetic = arithmetic
        self.outcomes: list[Outcome] = []
        self.taken: dict[int, int | None] = {}
        for step in steps:
            try:
                self.outcomes.append(exactly(point[step.detail]) if step.kind is Kind.INPUT else self._run(step))
            except NoBound as failure:
                self.outcomes.append(failure.reason)

    def known(self, place: int) -> Estimate:
        outcome = self.outcomes[place]
        if isinstance(outcome, Reason):
            raise NoBound(outcome)
        return outcome

    def _run(self, step: Step) -> Estimate:
        if step.kind is Kind.CONSTANT:
            return self.arithmetic.constant(to_mpmath(step.detail))
        if step.kind is Kind.PIECEWISE:
            return self._piecewise(step)
        if step.kind is Kind.LOGIC:
            return self._logic(step)
        operands = [self.known(place) for place in step.operands]
        if step.kind is Kind.RELATION:
            return _relation(step.detail.rel_op, *operands)
        if any(operand is NAN for operand in operands):
            if step.kind is Kind.POWER and (operands[0].value == 1 or operands[1].value == 0):
                raise NoBound(Reason.UNDEFINED)  # IEEE arithmetic says 1
            return NAN
        if step.kind is Kind.EXTREMUM:
            return self._extremum(step, operands)
        if any(operand.size == mp.inf for operand in operands):
            raise NoBound(Reason.INFINITY)
        if step.kind is Kind.PIVOTED:
            self.taken[len(self.outcomes)] = step.operands[0]
            entry, largest = operands[0], max(operand.size for operand in operands)
            return entry._replace(error=entry.error + self.arithmetic.eps * largest)
        if step.kind is Kind.SUM:
            return self.arithmetic.add(operands)
        if step.kind is Kind.PRODUCT:
            return self.arithmetic.multiply(operands, sum(self._steps[place] in _SIGNS for place in step.operands))
        if step.kind is Kind.POWER:
            return self.arithmetic.power(*operands)
        if step.kind is Kind.SLOPE:
            function, position = step.detail
            return self._apply(function, function.slope(position), operands)
        return self._function(step.detail, operands)

    def _function(self, function: Function, operands: list[Estimate]) -> Estimate:
        if function.template.func is sp.Abs:  # its kink moves the value by no more than the operand moved
            size, error = operands[0].size, operands[0].error
            return Estimate(size, size, error if operands[0].axis else error + self.arithmetic.eps * size, 1)
        result = self._apply(function, function, operands)
        return result._replace(axis=1) if function.always_real and result is not NAN else result

    def _apply(self, function: Function, kernel: Kernel, operands: list[Estimate]) -> Estimate:
        ulps, rounded = stated_accuracy(function)
        for place in rounded:
            operand = operands[place]
            operands[place] = operand._replace(error=operand.error + ulps * self.arithmetic.eps * operand.size)
        return self.arithmetic.apply(kernel, operands, ulps)

    def _piecewise(self, step: Step) -> Estimate:
        for branch, condition in zip(step.operands[::2], step.operands[1::2], strict=True):
            if self.known(condition).value:
                self.taken[len(self.outcomes)] = branch
                return self.known(branch)
        return NAN

    def _logic(self, step: Step) -> Estimate:
        deciding = {sp.And: FALSE, sp.Or: TRUE}.get(step.detail)
        if deciding and any(self.outcomes[place] == deciding for place in step.operands):
            return deciding
        return TRUE if step.detail(*(bool(self.known(place).value) for place in step.operands)) else FALSE

    def _extremum(self, step: Step, operands: list[Estimate]) -> Estimate:
        if any(operand.value.imag for operand in operands):
            raise NoBound(Reason.UNDEFINED)
        choose = max if step.detail is sp.Max else min
        winner = choose(range(len(operands)), key=lambda position: operands[position].value)
        best = operands[winner]
        rivals = [operand for operand in operands if not _apart(operand, best)]
        self.taken[len(self.outcomes)] = step.operands[winner] if len(rivals) == 1 else None
        return best._replace(error=max(rival.error for rival in rivals))


def _apart(left: Estimate, right: Estimate) -> bool:
    try:
        return bool(compare(left, right))
    except NoBound:
        return False


def _relation(name: str, left: Estimate, right: Estimate) -> Estimate:
    if left is NAN or right is NAN:
        return TRUE if name == "!=" else FALSE
    if name not in ("==", "!=") and (left.value.imag or right.value.imag):
        raise NoBound(Reason.UNDEFINED)
    return TRUE if _RELATIONS[name](compare(left, right), 0) else FALSE
