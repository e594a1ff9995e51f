"""Other ways to write a network, in which fewer numbers may differ by group.

V·S/(K + S) is also (V/K)·S/(1 + S/K). If only K differs, the first has one number per group and the second has two.
Which rewritings there are depends only on a network's shape, so they can be applied to each group's network in turn.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from symnet.regression.model import FREE, ONE, PIVOT, Factor, Node, Term, is_call, nodes, substituted, total
from symnet.regression.simplify import like_terms_added


def _divided(terms: Sequence[Term], pivot: int, scale: float) -> tuple[Term, ...]:
    scaled = [Term(term.weight / scale, term.factors) for term in terms]
    scaled[pivot] = scaled[pivot]._replace(mode=PIVOT)
    return tuple(scaled)


def _power(size: float, exponent: float) -> float:
    return float(np.power(abs(size), exponent))


def _of_term(term: Term) -> Iterator[Term]:
    """A bracket takes another pivot, or a factor takes in the weight."""
    sign = math.copysign(1, term.weight)
    for position, factor in enumerate(term.factors):

        def having(weight: float, mode: int, base: Node, position: int = position) -> Term:
            factors = (f._replace(base=base) if k == position else f for k, f in enumerate(term.factors))
            return Term(weight, tuple(factors), mode)

        base, may_move = factor.base, bool(term.mode & FREE and factor.power)
        if isinstance(base, int):
            if may_move and factor.free and not factor.odd:
                yield having(
                    sign, 0, total(Term(_power(term.weight, 1 / factor.power), (Factor(base),)))._replace(sign=1)
                )
        elif base.function == "sum" and len(base.terms) > 1:
            for pivot, own in enumerate(base.terms):
                if own.mode & FREE and not term.mode & PIVOT:
                    inner = base._replace(terms=_divided(base.terms, pivot, abs(own.weight)))
                    yield having(term.weight * _power(own.weight, factor.power), FREE, inner)
            if may_move:
                scale = _power(term.weight, 1 / factor.power)
                yield having(sign, 0, base._replace(terms=tuple(Term(t.weight * scale, t.factors) for t in base.terms)))
        elif base.function == "exp" and may_move and len(base.terms) == 1 and base.terms[0].mode & FREE:
            # w·exp(a·x) is exp(a·(x + c)).
            rate, factors, _ = base.terms[0]
            origin = Term(float(np.log(abs(term.weight)) / np.float64(factor.power * rate)))
            shifted = Term(rate, (Factor(total(Term(1.0, factors, PIVOT), origin)),))
            yield having(sign, 0, base._replace(terms=(shifted,)))


def _of_sum(node: Node, *, is_bracket: bool) -> Iterator[tuple[Term, ...]]:
    """A weight is taken out of all terms, or the constant becomes the value where a factor is 1."""
    terms = node.terms
    for pivot, own in enumerate(terms if len(terms) > 1 and not is_bracket else ()):
        if own.mode & FREE:
            yield (Term(own.weight, (Factor(total(*_divided(terms, pivot, own.weight))),)),)
    constant = next((term for term in terms if not term.factors and term.mode & FREE), None)
    for term in terms if constant else ():
        if constant and term.mode & FREE and len(term.factors) == 1 and isinstance(term.factors[0].base, Node):
            rise = Term(-term.weight, (Factor(total(ONE, Term(-1.0, term.factors, PIVOT))),))
            yield (
                Term(constant.weight + term.weight),
                rise,
                *(t for t in terms if t is not term and t is not constant),
            )


def _with_other_wave(node: Node) -> Iterator[Node]:
    turn = {"sin": -math.pi / 2, "cos": math.pi / 2}.get(node.function)
    if turn and any(not term.factors for term in node.terms):
        terms = tuple(term if term.factors else Term(term.weight + turn) for term in node.terms)
        yield node._replace(function="cos" if turn < 0 else "sin", terms=terms)


def _is_column(term: Term) -> bool:
    return len(term.factors) == 1 and isinstance(term.factors[0].base, int)


def unfamiliarity(net: Node) -> float:
    """A nat or two, to choose among rewritings that are as short: K + x is usual, and so is a small phase."""
    nats = 0.0
    for node in nodes(net):
        if node.function in ("sin", "cos"):
            nats += sum(min(abs(term.weight), math.pi) for term in node.terms if not term.factors)
        elif node.function == "sum" and node is not net:
            # K/x + 1 is written as K + x in the end.
            lone = [(term.factors[0].power, term.mode & FREE) for term in node.terms if _is_column(term)]
            has_free_constant = any(term.mode & FREE and not term.factors for term in node.terms)
            nats += 1.5 * (has_free_constant if any(power == -1 for power, _ in lone) else (1, FREE) in lone)
    return nats


def rewritings(net: Node) -> Iterator[Node]:
    for node in nodes(net):
        if is_call(node):
            continue
        changed = [
            (*node.terms[:k], new, *node.terms[k + 1 :]) for k, t in enumerate(node.terms) for new in _of_term(t)
        ]
        for terms in (*changed, *_of_sum(node, is_bracket=node is not net and node.function == "sum")):
            yield substituted(net, node, node._replace(terms=terms))
        yield from (substituted(net, node, other) for other in _with_other_wave(node))


def _kink(term: Term) -> tuple[Node, bool] | None:
    """The sum s of a term w·|s| or w·ramp(s), and whether it is the second."""
    base, power, odd, free = term.factors[0] if len(term.factors) == 1 else Factor(0)
    if isinstance(base, int) or power != 1 or free:
        return None
    is_kink = base.function in ("abs", "ramp") or (base.function == "sum" and not (odd or base.sign))
    return (base, base.function == "ramp") if is_kink else None


def with_ramps(net: Node) -> Iterator[Node]:
    """With one side of a kink written out, and a ramp for the other. That side may be the same in all groups.

    If the ramp can also share that side's weight, it may come to cancel it, which makes a plateau.
    """
    for node in (node for node in nodes(net) if not is_call(node)):
        for term, (inner, is_ramp) in ((term, kink) for term in node.terms if (kink := _kink(term))):
            for sign in (1, -1):
                # |s| is 2·ramp(±s) ∓ s, and ramp(s) is ramp(-s) + s.
                weight, slope = term.weight * (2 - is_ramp), term.weight * (sign < 0 if is_ramp else -sign)
                ramp = (Factor(Node("ramp", tuple(t._replace(weight=sign * t.weight) for t in inner.terms), 1)),)
                line = [Term(slope * t.weight, t.factors) for t in inner.terms]
                side = like_terms_added([*(t for t in node.terms if t is not term), *line])
                yield substituted(net, node, node._replace(terms=(*side, Term(weight, ramp))))
                for own in (t for t in side if t.factors and any(t.factors == each.factors for each in inner.terms)):
                    both = total(Term(1.0, own.factors, PIVOT), Term(weight / own.weight, ramp))
                    terms = (*(t for t in side if t is not own), Term(own.weight, (Factor(both),)))
                    yield substituted(net, node, node._replace(terms=terms))
