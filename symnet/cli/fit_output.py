"""What `symnet fit` prints and saves: the report or JSON, a table, and a picture."""

import csv
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np

import symnet
from symnet.cli.fit_job import FitJob
from symnet.cli.formula import real_number, split_equation
from symnet.cli.printing import output, print_json, scalar_text
from symnet.data.files.writing import spreadsheet_text
from symnet.errors import SymnetValueError
from symnet.reporting.text import plain, with_error


class Printer:
    """It checks its options when it is made, so that no long fit is lost to a slip in them."""

    def __init__(self, options: Namespace) -> None:
        self.options, self.method = options, "profile" if options.profile else "linear"
        self.level = real_number(options.level, "--level") if options.level else 0.95
        if not 0 < self.level < 1:
            raise SymnetValueError(f"--level must lie between 0 and 1, as 0.95 does, not {options.level}")
        if options.profile and options.by:
            raise SymnetValueError("--profile is for a single fit. Leave out --by or --profile")
        for name in ("log", "x", "panels", "components"):
            if getattr(options, name) and not options.plot:
                raise SymnetValueError(f"--{name} is for a picture. Give --plot FILE too")
        if options.out and options.out.lower().endswith((".xlsx", ".xls", ".ods")):
            raise SymnetValueError(f"--out writes CSV, not a workbook such as {options.out}. End the name in .csv")
        self.derived = {name or text.strip(): text for name, text in map(split_equation, options.derive)}
        for text in self.derived.values():
            symnet.compile(text)

    def show(self, result: Any, job: FitJob, comparison: Any) -> None:
        options, table = self.options, job.table
        derived = {name: result.derived(text) for name, text in self.derived.items()}
        if options.json:
            more = {"derived": {name: estimate._asdict() for name, estimate in derived.items()}, "level": self.level}
            more["interval"] = result.interval(self.level, **({} if options.by else {"method": self.method}))
            more |= {"comparison": comparison.to_dict()} if comparison else {}
            # Here an infinite error is spelt out, and is not null.
            errors = {} if options.by else {"stderr": result.stderr}
            print_json(result.to_dict() | errors | plain(more) | table.counts)
        elif options.out != "-" and options.by:
            print(table.in_lines(result.report(None if options.out is None else 20, derived=derived)))
        elif options.out != "-":
            lines = [*_fitted_equations(result, job), table.in_lines(result.report(self.level, method=self.method))]
            print("\n".join([*lines, *(f"{name} = {with_error(*estimate)}" for name, estimate in derived.items())]))
        if comparison and not options.json and options.out != "-":
            print(f"\n{comparison}")
        if options.out:
            write_columns(_group_table(result, derived) if options.by else self._curve(result, job), options.out)
        if options.plot:
            self._plot(result, job)

    def _plot(self, result: Any, job: FitJob) -> None:
        options, table = self.options, job.table
        varying = [name for name in job.inputs if name != options.doses and np.ptp(table.columns[name])]
        x = options.x or options.time or (varying[0] if varying else None)
        ylabels = [table.headings[name] for name in (*job.targets, options.imaginary) if name]
        result.plot(
            options.plot,
            x=options.x,
            panels=options.panels or None,
            components=options.components,
            log=options.log,
            band=self.level,
            xlabel=table.headings.get(x or ""),
            ylabel=None if options.output else ylabels,
        )

    def _curve(self, result: Any, job: FitJob) -> dict[str, Any]:
        options, table = self.options, job.table
        names = [name for name in (options.subject, options.output, *job.inputs, *job.targets) if name]
        columns = {table.headings[name]: table.columns[name] for name in names}
        more = {"fit": result.predict(), "residual": result.residuals}
        for kind in ("confidence", "prediction"):
            more[f"{kind}_low"], more[f"{kind}_high"] = result.band(level=self.level, kind=kind)
        if len(job.targets) > 1:
            more = {
                f"{target}_{name}": each[:, n] for n, target in enumerate(job.targets) for name, each in more.items()
            }
        return columns | {f"{name}_" if name in columns else name: column for name, column in more.items()}


def _fitted_equations(result: Any, job: FitJob) -> list[str]:
    """A sum over doses is not shown."""
    if job.options.doses:
        return []
    exprs = result.expr if isinstance(result.expr, dict) else {job.targets[0]: result.expr}
    return [f"{name} = {expr}" for name, expr in exprs.items()]


def _group_table(result: Any, derived: Mapping[str, Any]) -> dict[str, Any]:
    labels = zip(*result.groups, strict=True) if len(result.by) > 1 else [result.groups]
    columns: dict[str, Any] = dict(zip(result.by, labels, strict=True)) | result.columns()
    for name, estimate in derived.items():
        columns[name], columns[f"{name}_stderr"] = estimate
    return columns


def _cell(value: Any) -> str:
    return (
        scalar_text(value)
        if isinstance(value, float | complex)
        else spreadsheet_text("" if value is None else str(value))
    )


def write_columns(columns: Mapping[str, Any], path: str) -> None:
    with output(path) as stream:
        rows = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
        csv.writer(stream, lineterminator="\n").writerows(map(_cell, row) for row in (columns, *rows))
