"""Normal draws from Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011).

Its four words become four normals by the Box-Muller transform, in float64 whatever the call's dtype is.
"""

import math
from collections.abc import Sequence
from importlib.resources import files

import torch
from torch import Tensor

from symnet.trained_ops.devices import has_float64

from ..ir.graph import Node, Operand
from ..ir.record import CFunction, define, flat

DRAWS = 4
_ROUNDS, _MASK = 10, 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def words(c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor, k0: Tensor, k1: Tensor) -> tuple[Tensor, ...]:
    """In int64. Products wrap round, and the bits above the lowest 32 are cleared only where they would matter."""
    c0, c2, k1 = c0 & _MASK, c2 & _MASK, k1 + (k0 >> 32)
    for _ in range(_ROUNDS):
        p0, p1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = ((p1 >> 32) ^ c1 ^ k0) & _MASK, p1, ((p0 >> 32) ^ c3 ^ k1) & _MASK, p0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1 & _MASK, c2, c3 & _MASK


def _philox(*args: Tensor) -> tuple[Tensor, ...]:
    wide = torch.float64 if has_float64(args[0].device) else torch.float32
    block, draws = [word.to(wide) for word in words(*(arg.detach().long() for arg in args))], []
    for first, second in (block[:2], block[2:]):
        radius, angle = (((first + 0.5) * 2.0**-32).log() * -2).sqrt(), second * (math.tau * 2.0**-32)
        draws += [radius * angle.cos(), radius * angle.sin()]
    return tuple(draw.to(args[0].dtype) for draw in draws)


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


# The arguments are the counter's four words and the key's two. The first of the key's may be any whole number, and
# carries into the second.
define(
    "philox",
    arity=6,
    kernel=_philox,
    c_function=CFunction(_source("philox.c"), _source("philox.h"), DRAWS),
    partials=flat,
    detaches=True,
    several_results=True,
    is_structural=True,
)


def normals(key: Node, counter: Sequence[Operand]) -> list[Node]:
    """Four independent standard normals. None lies beyond 6.8."""
    block = key.graph.call("philox", *counter, key, 0)
    return [key.graph.add("item", (block,), position) for position in range(DRAWS)]
