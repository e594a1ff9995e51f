"""Choices among judged models, with groups or without: the front, the rivals, and greedy shortening."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from symnet.regression.description_length import Description
from symnet.regression.selection import RIVAL_NATS

_MOST_RIVALS, _MOST_REFUSALS = 3, 4


class Ranked(Protocol):
    @property
    def length(self) -> float: ...
    @property
    def misfit(self) -> float: ...
    @property
    def description(self) -> Description: ...
    @property
    def model(self) -> Any: ...


R = TypeVar("R", bound=Ranked)
# A rank, of which the lowest is tried first; what is changed; and a function that makes the change and judges it.
Change = tuple[float, Hashable, Callable[[], R | None]]


def front(models: Iterable[R]) -> list[R]:
    """By size, each model that leaves less unexplained than all smaller ones."""
    found: list[R] = []
    for each in sorted(models, key=lambda each: (each.description.size, each.length)):
        if not found or (each.description.size > found[-1].description.size and each.misfit < found[-1].misfit - 1):
            found.append(each)
    return found


def rivals_of(ranked: Sequence[R], differ: Callable[[Any, Any], bool]) -> list[R]:
    """The models that are nearly as short as the first, and `differ` from it and from each other."""
    found = [ranked[0]]
    for other in ranked[1:]:
        if other.length < ranked[0].length + RIVAL_NATS and all(differ(other.model, each.model) for each in found):
            found.append(other)
    return found[1 : _MOST_RIVALS + 1]


def shortened(found: R, changes: Callable[[R], Iterable[Change[R]]]) -> R:
    """Make one change at a time while that shortens the description."""
    refused: set[Hashable] = set()
    while len(refused) < _MOST_REFUSALS and (options := [each for each in changes(found) if each[1] not in refused]):
        _, changed, make = min(options, key=lambda option: option[0])
        if (simpler := make()) and simpler.length < found.length - 1e-3:
            found, refused = simpler, set()
        else:
            refused.add(changed)
    return found
