"""Angles whose sine and cosine are both wanted, as in any rotation: they are computed together, several at a time."""

from collections import Counter
from collections.abc import Callable, Sequence

from ...ir.graph import Node
from .templates import definitions_for

_PAIR = ("sin", "cos")
_MOST_AT_ONCE = 4


class Angles:
    """Those among some steps. What the statements need is added to `declarations`."""

    def __init__(self, steps: Sequence[Node], declarations: dict[str, None]) -> None:
        counts = Counter(node.args[0] for node in steps if node.op in _PAIR)
        self._waiting = {angle: None for angle, count in counts.items() if count == len(_PAIR)}
        self._places: dict[Node, str] = {}
        self._declarations = declarations

    def has(self, node: Node) -> bool:
        return node.op in _PAIR and (node.args[0] in self._waiting or node.args[0] in self._places)

    def write(self, node: Node, is_ready: Callable[[Node], bool], name_of: Callable[[Node], str]) -> tuple[str, str]:
        """Any statement that has to come first, and the expression for `node`."""
        statement = ""
        if node.args[0] in self._waiting:
            ready = (angle for angle in self._waiting if is_ready(angle))
            group = list(dict.fromkeys((node.args[0], *ready)))[:_MOST_AT_ONCE]
            number, count = len(self._places), len(group)
            for position, angle in enumerate(group):
                del self._waiting[angle]
                self._places[angle] = f"{number}[{position}]"
            function = f"SINES_AND_COSINES({count})"
            self._declarations |= dict.fromkeys((*definitions_for(function), function))
            arguments = f"(V[]){{{', '.join(map(name_of, group))}}}, sin{number}, cos{number}"
            statement = f"V sin{number}[{count}], cos{number}[{count}]; sines_and_cosines{count}({arguments});\n"
        return statement, f"{node.op}{self._places[node.args[0]]}"
