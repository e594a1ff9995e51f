"""Learning a product of powers' rule for signs. Signs multiply as bits add, so this is linear algebra modulo 2."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..readout import Weight
from ..trained_op import Radicand, SignRule


def learn_signs(inputs: Tensor, targets: Tensor, weights: Sequence[Weight]) -> SignRule:
    """Find the rule that the examples follow, if there is one.

    Where they leave it open, a whole exponent has its usual parity, and fractional ones give NaN for signs
    that the examples do not imply.
    """
    arity = len(weights)
    telling = (inputs != 0).all(-1) & (targets != 0) & targets.isfinite()
    negative = torch.cat([inputs, targets[:, None]], dim=1)[telling] < 0
    # Bit 0 is always set, and stands for the overall sign; then come the arguments, and last the target.
    patterns = {1 + sum(2 << index for index, bit in enumerate(row) if bit) for row in negative.tolist()}
    target_bit = 2 << arity

    usual = sum(2 << index for index, weight in enumerate(weights) if weight % 2 == 1)
    surprises = _reduced(pattern ^ (target_bit * ((pattern & usual).bit_count() % 2)) for pattern in patterns)
    rule = usual ^ sum(pivot for pivot, row in surprises.items() if row & target_bit)

    rooted = [2 << index for index, weight in enumerate(weights) if weight % 1 != 0]
    seen = _reduced(pattern & (1 + sum(rooted)) for pattern in patterns)
    checks = [bit + sum(pivot for pivot, row in seen.items() if row & bit) for bit in rooted if bit not in seen]
    radicands = tuple(Radicand(_arguments_in(check, arity), _sign_in(check)) for check in checks)
    odd = _arguments_in(rule, arity)
    return SignRule(tuple(index in odd for index in range(arity)), _sign_in(rule), radicands)


def _reduced(rows: Iterable[int]) -> dict[int, int]:
    """Reduced row echelon form of rows of bits: each row by its lowest bit, which no other row has."""
    by_pivot: dict[int, int] = {}
    for row in rows:
        for pivot, earlier in by_pivot.items():
            if row & pivot:
                row ^= earlier
        if row:
            lowest = row & -row
            by_pivot = {pivot: earlier ^ row if earlier & lowest else earlier for pivot, earlier in by_pivot.items()}
            by_pivot[lowest] = row
    return by_pivot


def _arguments_in(bits: int, arity: int) -> tuple[int, ...]:
    return tuple(index for index in range(arity) if bits & (2 << index))


def _sign_in(bits: int) -> int:
    return -1 if bits & 1 else 1
