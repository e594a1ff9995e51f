"""Several data sets, long tables and dosing tables, joined into one formula over one table.

The rows of all experiments are stacked. What differs between them becomes an input: a condition that is a number is a
column, and where the models differ or a condition is a parameter, a column of codes chooses a branch of a `Piecewise`.
So each model is compiled once, however many experiments use it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy
import torch
from scipy import linalg

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.ir.formula import Slot
from symnet.data.columns import PhysicalUnit
from symnet.errors import SymnetValueError, UnsupportedError
from symnet.fitting.doses import DoseInputs, problems_in, row_labels
from symnet.fitting.experiments import Call, Experiment, Reader, naming
from symnet.fitting.formula import by_names, choice, leaves_of
from symnet.fitting.measurement_errors import KNOWN_SIGMA
from symnet.fitting.samples import (
    TABLES,
    Array,
    NumericColumns,
    Samples,
)

_NOISE_CHOICE = "the number of the experiment's noise"


def _substitutions(readers: Sequence[Reader], call: Call) -> dict[str, Any]:
    """What each name of the models stands for in the joined formula. The experiments get the constants for it."""
    leaves: dict[str, Any] = {}
    for slot in (slot for reader in readers for slot in reader.slots.values()):
        # Text has no assumptions, and takes those of a SymPy symbol of the same name.
        if slot.name not in leaves or leaves[slot.name] == sympy.Symbol(slot.name):
            leaves[slot.name] = slot.leaf
    found = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, sympy.Symbol)}
    plain = dict(found)
    for name in dict.fromkeys(name for reader in readers for name in (*reader.conditions, *reader.slots)):
        if not (users := [reader for reader in readers if name in reader.reads or name in reader.slots]):
            if not any(name in reader.noise.names_read(reader.columns) for reader in readers):
                known = listing(sorted({name for reader in readers for name in reader.reads}))
                raise SymnetValueError(f"the condition {name!r} is in no model. Choose from: {known}")
            continue
        has_column = [reader for reader in users if any(slot.name == name for slot in reader.inputs)]
        has_number = [reader for reader in users if name in reader.conditions and reader.conditions[name].is_number]
        has_parameter = [reader for reader in users if any(slot.name == name for slot in reader.parameters)]
        if has_column and has_parameter:
            raise SymnetValueError(
                f"{name!r} is a column in experiment {has_column[0].name!r}, but not in {has_parameter[0].name!r}. "
                "Add the column there, or give that experiment a number or a parameter for it in conditions"
            )
        if not any(name in reader.conditions for reader in users):
            continue
        if name in call.declared and not has_parameter:
            raise SymnetValueError(f"conditions set {name!r} in every experiment. Leave it out of start and fixed")
        # Beside a parameter of that name, the column of its known values needs another.
        column = sympy.Symbol(f"the value of {name}" if has_parameter else name, real=True)
        if any(name in reader.slots and name in reader.conditions for reader in has_column):
            raise SymnetValueError(f"{name!r} is both a condition and a column of the data. Leave out one")
        values = [
            column
            if reader in has_column or reader in has_number
            else by_names(reader.conditions.get(name, sympy.Symbol(name)), plain)
            for reader in users
        ]
        found[name], codes = choice(values, selector := f"the choice of {name}")
        for reader, code, value in zip(users, codes, values, strict=True):
            reader.source.constants[selector] = code
            if reader in has_number:
                reader.source.constants[column.name] = float(reader.conditions[name])
            if value != column or has_parameter:
                reader.source.tied += (name,) * (name in reader.conditions)
    return found


def _joined_formula(readers: Sequence[Reader], values: Mapping[str, Any]) -> Any:
    """A formula for each output, which holds those of all experiments and labels."""
    written = list(dict.fromkeys(expr for reader in readers for expr in reader.outputs))
    rule = {
        symbol: values[name_of(symbol)] for expr in written for symbol in expr.free_symbols if name_of(symbol) in values
    }
    rule = {symbol: value for symbol, value in rule.items() if value != symbol}
    # The states of one solution must go on sharing one problem.
    rule |= {problem: problem.xreplace(rule) for problem in problems_in(written)}
    finished = {expr: expr.xreplace(rule) for expr in written}
    outputs = []
    for position in range(max(reader.source.width for reader in readers)):
        branches: list[tuple[Any, dict[str, float]]] = []
        for reader in readers:
            if reader.source.output is not None and not position:
                branches += zip(reader.outputs, reader.source.choices.values(), strict=True)
            elif position < reader.source.width:
                branches.append((reader.outputs[position], reader.source.constants))
        expr, codes = choice(
            [finished[expr] for expr, _ in branches], selector := f"the choice of output {position + 1}"
        )
        for (_, constants), code in zip(branches, codes, strict=True):
            constants[selector] = code
        outputs.append(expr)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _stacked(tables: Sequence[Array | None], shapes: Sequence[tuple[int, ...]], filler: float) -> Array:
    """Tables like the experiments' targets, one below the other and filled to the greatest width."""
    width = max(shape[1] for shape in shapes)
    tables = [np.full(shape, filler) if table is None else table for table, shape in zip(tables, shapes, strict=True)]
    return np.vstack([np.pad(table, ((0, 0), (0, width - table.shape[1])), constant_values=filler) for table in tables])


def _joined_noise(readers: Sequence[Reader]) -> list[Samples]:
    """The experiments' samples, with one formula for the noise of all if any has one."""
    parts = [reader.samples for reader in readers]
    is_known = [part.sigma is not None or part.noise is not None for part in parts]
    if any(is_known) and not all(is_known):
        one, other = (readers[is_known.index(has_errors)].name for has_errors in (True, False))
        raise SymnetValueError(
            f"experiment {one!r} has errors, but {other!r} has no sigma, so they cannot be weighed against each "
            "other. Give it a number, or a name to be fitted"
        )
    if all(part.noise is None for part in parts):
        return parts
    if any(part.correlation is not None or part.x_sigma for part in parts):
        raise UnsupportedError("a formula for sigma cannot be combined with covariance or x_sigma. Give numbers")
    noise, codes = choice(
        [sympy.Symbol(KNOWN_SIGMA) if part.noise is None else part.noise for part in parts], _NOISE_CHOICE
    )
    columns = {name for part in parts for name in part.covariates}
    for number, (reader, part) in enumerate(zip(readers, parts, strict=True)):
        covariates = {KNOWN_SIGMA: part.sigma} if part.sigma is not None else dict(part.covariates)
        read = set() if part.noise is None else set(map(name_of, part.noise.free_symbols))
        if lacking := sorted(read & columns - set(covariates)):
            raise SymnetValueError(f"sigma reads the column {lacking[0]!r}, which experiment {reader.name!r} lacks")
        covariates[_NOISE_CHOICE] = np.full(part.target.shape, float(codes[number]))
        parts[number] = replace(part, sigma=None, noise=noise, covariates=covariates)
    return parts


def _joined_samples(readers: Sequence[Reader]) -> Samples:
    """All but the inputs."""
    parts = _joined_noise(readers)
    shapes = [part.target.shape for part in parts]
    tables: dict[str, Any] = {
        name: _stacked([getattr(part, name) for part in parts], shapes, math.nan if name == "target" else 1.0)
        for name in TABLES
        if name != "gaps" and any(getattr(part, name) is not None for part in parts)
    }
    gaps, correlation = np.isnan(tables["target"]), None
    if any(part.correlation is not None for part in parts):
        blocks = [np.eye(part.target.size) if part.correlation is None else part.correlation for part in parts]
        cells = np.flatnonzero(_stacked([np.ones(shape) for shape in shapes], shapes, 0))
        correlation = np.eye(gaps.size)
        correlation[np.ix_(cells, cells)] = linalg.block_diag(*blocks)
    first = max(parts, key=lambda part: part.target.shape[1])
    input_units = {name: unit for part in parts for name, unit in part.input_units.items()}
    target_units = {
        f"{part.names[output] if part.names else 'the target'} of experiment {reader.name!r}": unit
        for reader, part in zip(readers, parts, strict=True)
        for output, unit in enumerate(part.target_units)
        if unit and len(parts) > 1
    }
    replace(first, input_units=input_units | target_units).check_units()
    return Samples(
        (),
        gaps.shape[:1],
        names=first.names if all(part.names == first.names for part in parts) else (),
        input_units=input_units,
        target_units=first.target_units,
        gaps=gaps if gaps.any() else None,
        successes=tuple(dict.fromkeys(label for reader in readers for label in reader.successes)),
        x_sigma={
            name: np.concatenate([part.x_sigma.get(name, np.zeros(len(part.target))) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.x_sigma)
        },
        correlation=correlation,
        noise=first.noise,
        covariates={
            name: _stacked([part.covariates.get(name) for part in parts], shapes, 1.0)
            for name in dict.fromkeys(name for part in parts for name in part.covariates)
        },
        sources=tuple(reader.source for reader in readers),
        origins=np.array([(number, row) for number, (rows, _) in enumerate(shapes) for row in range(rows)]),
        **tables,
    )


class Joined:
    """`formula` reads the columns of `table`. `groups` has the columns that `by` names."""

    def __init__(self, experiments: Mapping[Any, Experiment], call: Call) -> None:
        readers: list[Reader] = []
        units: dict[str, PhysicalUnit | None] = {}
        for name, experiment in experiments.items():
            with naming(name):
                readers.append(Reader(name, experiment, call, units))
                # A column or a condition is converted to the physical unit that it had first.
                units |= _input_units(readers[-1])
        doses = DoseInputs([dosing for reader in readers for dosing in reader.source.dosings])
        problems = problems_in([expr for reader in readers for expr in reader.outputs]) if doses.counts else {}
        dosed = {problem: doses.dosed_problem(problem) for problem in problems}
        targets = {name for reader in readers for name in reader.samples.names}
        for reader in readers:
            with naming(reader.name):
                reader.take_doses(doses, dosed)
                reader.read_columns(doses.all_names, targets)
        self.formula = _joined_formula(readers, _substitutions(readers, call))
        self._samples = _joined_samples(readers)
        self.noise_names = set(map(name_of, getattr(self._samples.noise, "free_symbols", ())))

        tables = [reader.table() for reader in readers]
        self.table = {}
        for slot in leaves_of(self.formula, call.functions):
            known = [table[slot.name] for table in tables if slot.name in table]
            if known and not any(slot.name == own.name for reader in readers for own in reader.parameters):
                # An experiment whose model does not read an input takes another's value, which the formula can bear.
                filler = next((row for column in known for row in column if np.isfinite(row).all()), known[0][0])
                for reader, table in zip(readers, tables, strict=True):
                    if slot.name not in table:
                        table[slot.name] = np.broadcast_to(filler, (len(reader.measured), *filler.shape))
                        reader.source.constants[slot.name] = filler
                self.table[slot.name] = np.concatenate([table[slot.name] for table in tables])
        self.groups = readers[0].columns if len(readers) == 1 else NumericColumns(_labels(readers, call.by))

    def samples(self, slots: Sequence[Slot]) -> Samples:
        """With the inputs in the order of the compiled formula's."""
        return replace(self._samples, inputs=tuple(torch.from_numpy(self.table[slot.name]) for slot in slots))


def _input_units(reader: Reader) -> dict[str, PhysicalUnit | None]:
    read = {name_of(symbol) for expr in dict.fromkeys(reader.outputs) for symbol in expr.free_symbols}
    units = {name: reader.columns[name].unit for name in read if name in reader.columns}
    return units | {name: unit for name, unit in reader.columns.units.items() if name in reader.conditions}


def _labels(readers: Sequence[Reader], by: Sequence[Any]) -> dict[Any, list[Any]]:
    found: dict[Any, list[Any]] = {name: [] for name in by}
    for reader in readers:
        for name in by:
            with naming(reader.name):
                found[name] += row_labels(reader.columns, [name], len(reader.measured))
    return found
