"""From blocks of steps to bytecode: fusing, list scheduling, and linear-scan allocation of the interpreter's slots.

The code is a sequence of runs. Each is an opcode, a count, and so many times the slots of a result and its arguments.
Steps of one operator are put in one run wherever their order allows, so that the interpreter seldom has to branch.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .steps import Repeat, Step, Steps

# The opcodes that machine.c defines. Those of `Program.operators` follow them.
_END, _LEAVE_UNLESS, _REPEAT, _LOOKUP, FIRST_OPERATOR = range(5)
_MULTIPLY_AND_ADD = "multiply and add"
SLOT_BYTES = 64
# Every program has these, so that most programs share one interpreter.
_USUAL_OPERATORS = (
    *("copy", "same", _MULTIPLY_AND_ADD, "/", "square root"),
    *("lt", "le", "eq", "ne", "and", "or", "not", "select", "abs", "max", "min", "floor", "nan_if_negative"),
    *("exp", "expm1", "log", "log1p", "pow", "cube root", "sin", "cos"),
)


class Program(NamedTuple):
    """The first slots hold the arguments, and the next the `lasting` values, given by their bits."""

    operators: tuple[str, ...]
    slots: int
    code: NDArray[np.int32]
    lasting: NDArray[np.int64]
    tables: NDArray[np.float64]
    outputs: NDArray[np.int32]


def _results(step: Step | Repeat) -> Iterable[int]:
    return (step.result,) if isinstance(step, Step) else (variable for variable, _ in step.first)


class _Assembler:
    def __init__(self, steps: Steps) -> None:
        # Only -0 adds nothing to every number. Negative values have no other use.
        self.lasting, self._neutral = steps.lasting | {-1: -0.0, -2: 1.0, -3: -1.0}, (-1, -2, -3)
        # A slot is known by its offset in bytes.
        self.slots = {value: slot * SLOT_BYTES for slot, value in enumerate((*range(steps.arguments), *self.lasting))}
        self.count, self._lasting = len(self.slots), set(self.slots)
        self._free: list[int] = []
        self.opcodes = {op: opcode for opcode, op in enumerate(_USUAL_OPERATORS, FIRST_OPERATOR)}
        self.code: list[int] = []
        self.tables: dict[bytes, int] = {}
        self._loop_reads: dict[int, tuple[int, ...]] = {}
        # The operator of the run that is being written, and the place of its count.
        self._run = "", 0

    def _reads(self, step: Step | Repeat) -> tuple[int, ...]:
        if isinstance(step, Step):
            return step.args
        if id(step) not in self._loop_reads:
            inside = {value for own in (step, *step.body) for value in _results(own)}
            read = (*(value for own in step.body for value in self._reads(own)), *(value for _, value in step.after))
            outside = [value for value in dict.fromkeys(read) if value not in inside]
            self._loop_reads[id(step)] = (*(value for _, value in step.first), *outside)
        return self._loop_reads[id(step)]

    def _fused(self, block: list[Step | Repeat], kept: list[int]) -> list[Step | Repeat]:
        """Sums, products and negations all become a + b·c, which rounds twice and so gives the same bits.

        That makes runs several times as long, and a product that only a sum reads becomes part of that step.
        """
        uses, (zero, one, minus_one) = Counter([*kept, *chain.from_iterable(map(self._reads, block))]), self._neutral
        products: dict[int, tuple[int, ...]] = {}
        fused: dict[int, Step | Repeat] = {}
        for step in block:
            if isinstance(step, Repeat):
                fused[step.first[0][0]] = step
                continue
            op, result, args, _ = step
            if op == "+" and (args[0] in products or args[1] in products):
                other, product = args if args[1] in products else args[::-1]
                del fused[product]
                step = Step(_MULTIPLY_AND_ADD, result, (other, *products[product]))
            elif op in ("+", "-"):
                step = Step(_MULTIPLY_AND_ADD, result, (*args, one if op == "+" else minus_one))
            elif op in ("*", "negate"):
                factors = args if op == "*" else (*args, minus_one)
                step = Step(_MULTIPLY_AND_ADD, result, (zero, *factors))
                if uses[result] == 1:
                    products[result] = factors
            fused[result] = step
        return list(fused.values())

    def _scheduled(self, block: list[Step | Repeat]) -> Iterator[Step | Repeat]:
        """Stays with one operator for as long as a step of it is ready, and then turns to the earliest step left."""
        makers = {value: place for place, step in enumerate(block) for value in _results(step)}
        ops = [step.op if isinstance(step, Step) else "" for step in block]
        users: list[list[int]] = [[] for _ in block]
        waiting, ready = [0] * len(block), defaultdict[str, list[int]](list)
        for place, step in enumerate(block):
            for value in self._reads(step):
                if value in makers and value not in self._lasting:
                    users[makers[value]].append(place)
                    waiting[place] += 1
            if not waiting[place]:
                ready[ops[place]].append(place)
        for earliest, op in enumerate(ops):
            if waiting[earliest] < 0:
                continue
            # The run grows while it is being taken.
            for place in ready[op]:
                waiting[place] = -1
                yield block[place]
                for user in users[place]:
                    waiting[user] -= 1
                    if not waiting[user]:
                        ready[ops[user]].append(user)
            ready[op].clear()

    def _allocate(self, value: int) -> int:
        if value not in self._lasting:
            if not self._free:
                self._free.append(self.count * SLOT_BYTES)
                self.count += 1
            self.slots[value] = self._free.pop()
        return self.slots[value]

    def _release(self, values: Iterable[int]) -> None:
        self._free += [self.slots[value] for value in values if value not in self._lasting]

    def _emit(self, op: str, *operands: int) -> None:
        if op != self._run[0]:
            opcode = _LOOKUP if op == "lookup" else self.opcodes.setdefault(op, FIRST_OPERATOR + len(self.opcodes))
            self._run = op, len(self.code) + 1
            self.code += opcode, 0
        self.code[self._run[1]] += 1
        self.code += operands

    def _control(self, *words: int) -> None:
        self._run = "", 0
        self.code += words

    def _loop(self, loop: Repeat) -> None:
        for variable, value in loop.first:
            self._emit("copy", self._allocate(variable), self.slots[value])
        top = len(self.code)
        self._control(_LEAVE_UNLESS, 0, self.slots[loop.first[0][0]])
        values = [value for _, value in loop.after]
        self.block(loop.body, values)
        for variable, value in loop.after:
            self._emit("copy", self.slots[variable], self.slots[value])
        self._release(dict.fromkeys(values))
        self._control(_REPEAT, top)
        self.code[top + 1] = len(self.code)

    def block(self, block: list[Step | Repeat], kept: list[int]) -> None:
        """Writes the code of a block. Of the values that it makes, only those `kept` hold their slots afterwards."""
        order, slots = list(self._scheduled(self._fused(block, kept))), self.slots
        last_uses = {value: place for place, step in enumerate(order) for value in _results(step)}
        for place, step in enumerate(order):
            for value in self._reads(step):
                if value in last_uses:
                    last_uses[value] = place
        ending: list[list[int]] = [[] for _ in order]
        for value in last_uses.keys() - kept:
            ending[last_uses[value]].append(value)
        for step, ended in zip(order, ending, strict=True):
            if isinstance(step, Repeat):
                self._loop(step)
                self._release(ended)
                continue
            operands = [slots[value] for value in step.args]
            if step.table:
                operands += self.tables.setdefault(step.table, sum(map(len, self.tables)) // 8), len(step.table) // 8
            # A result may take the slot of an argument that ends here.
            self._release(value for value in ended if value != step.result)
            self._emit(step.op, self._allocate(step.result), *operands)
            if step.result in ended:
                self._release([step.result])


def _bits(value: Any) -> int:
    return -1 if isinstance(value, str) else int(np.float64(value).view(np.int64))


def assemble(steps: Steps) -> Program:
    assembler = _Assembler(steps)
    assembler.block(steps.block, steps.outputs)
    return Program(
        tuple(assembler.opcodes),
        assembler.count,
        np.array([*assembler.code, _END, 0], np.int32),
        np.array([*map(_bits, assembler.lasting.values())], np.int64),
        np.frombuffer(b"".join(assembler.tables)),
        np.array([assembler.slots[value] for value in steps.outputs], np.int32),
    )
