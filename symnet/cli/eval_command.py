"""`symnet eval`: a formula's value and partial derivatives, at a point or down a table."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from tqdm import tqdm

from symnet.cli.data import data_path, opened
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import assigned_numbers, compile_formula, split_equation, variables
from symnet.cli.printing import note, output, print_json, scalar_text
from symnet.errors import SymnetValueError
from symnet.tables.writing import TableWriter


def run(options: Namespace) -> ExitCode:
    if options.out and options.out.lower().endswith((".xlsx", ".xls", ".ods")):
        raise SymnetValueError(f"--out writes CSV, not a workbook such as {options.out}. End the name in .csv")
    net = compile_formula(options)
    given = assigned_numbers(options.assignments, variables(net), net.domain)
    missing = [name for name in variables(net) if name not in given]
    path = data_path(options, missing)
    with output(options.out) as stream:
        if path is None:
            _print_point(options, net, given, stream)
        else:
            _print_table(options, net, given, missing, path, stream)
    return ExitCode.OK


def _print_point(options: Namespace, net: Any, given: Mapping[str, Any], stream: TextIO) -> None:
    value, partials = _evaluate(net, given, 1, options.grad)
    if options.json:
        gradient = {"gradient": {name: partial[0].tolist() for name, partial in partials.items()}}
        print_json({"value": value[0].tolist(), **(gradient if options.grad else {})}, stream)
        return
    for _, entry in _entries(value):
        print(scalar_text(entry.item()), file=stream)
    for name, partial in partials.items():
        for index, entry in _entries(partial):
            print(f"d{index}/d{name} = {scalar_text(entry.item())}", file=stream)
    if value.isnan().any():
        note("the result is NaN; symnet explain shows where that begins")


def _print_table(
    options: Namespace, net: Any, given: Mapping[str, Any], missing: list[str], path: str, stream: TextIO
) -> None:
    label = split_equation(options.formula)[0] or "result"

    def results(columns: Mapping[str, Any], rows: int) -> dict[str, Any]:
        return dict(_named_columns(label, *_evaluate(net, {**given, **columns}, rows, options.grad)))

    with (
        opened(options, path, missing) as (table, keys),
        tqdm(unit=" rows", unit_scale=True, delay=2, leave=False, disable=stream.isatty() or None) as progress,
    ):
        writer = TableWriter(stream, table, list(results(dict.fromkeys(missing, 1.0), 1)), options.json)
        for block in table.blocks():
            columns = {name: block.numbers[key] for name, key in keys.items()}
            writer.write(block, list(results(columns, len(block.lines)).values()))
            progress.update(len(block.lines))
        writer.start()


def _evaluate(net: Any, values: Mapping[str, Any], rows: int, grad: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """The result, with one row for each row of the inputs, and its derivative by each input."""
    inputs = {name: torch.from_numpy(np.full(rows, values[name])) for name in variables(net)}
    if not inputs:
        value = net()
        return value.expand(rows, *value.shape), {}
    value = net({name: tensor.requires_grad_(grad) for name, tensor in inputs.items()})
    if not grad:
        return value, {}
    if value.ndim > 1 or value.is_complex():
        # Backwards, one entry's infinite slope would put NaN into the derivatives of the others.
        return value.detach(), {name: _forward_partial(net, inputs, name) for name in inputs}
    if not value.requires_grad:
        return value, dict.fromkeys(inputs, torch.zeros_like(value))
    partials = torch.autograd.grad(value.sum(), list(inputs.values()), materialize_grads=True)
    return value.detach(), dict(zip(inputs, partials, strict=True))


def _forward_partial(net: Any, inputs: Mapping[str, Tensor], name: str) -> Tensor:
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(inputs[name].detach(), torch.ones_like(inputs[name]))
        value, tangent = forward_ad.unpack_dual(net({**inputs, name: dual}))
    return torch.zeros_like(value) if tangent is None else tangent


def _entries(tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each entry's index, such as "[0]", or "" for a single formula, with its column of rows."""
    for index in np.ndindex(*tensor.shape[1:]):
        yield "".join(f"[{position}]" for position in index), tensor[(..., *index)]


def _named_columns(label: str, value: Tensor, partials: Mapping[str, Tensor]) -> Iterator[tuple[str, Any]]:
    headings = [(label, "", value), *((f"d{label}", f"/d{name}", partial) for name, partial in partials.items())]
    for before, after, tensor in headings:
        for index, column in _entries(tensor):
            heading = before + index + after
            if column.is_complex():
                yield from ((f"re({heading})", column.real.numpy()), (f"im({heading})", column.imag.numpy()))
            else:
                yield heading, column.numpy()
