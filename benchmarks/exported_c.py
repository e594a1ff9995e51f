"""Builds the exported C of every formula of a corpus file with every warning an error, and compares it with the module.

python -m benchmarks.exported_c feynman.jsonl
"""

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import symnet
from benchmarks.corpus import read_formulas
from benchmarks.timing import print_table
from symnet.compiler.targets.c.toolchain import find_compiler

STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")


def built(source: str, name: str = "formula") -> Callable[[NDArray[Any], int], NDArray[Any]]:
    """`(rows of inputs, the number of outputs) -> rows of outputs`. A warning raises, even of a hidden double."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "f.c").write_text(source, encoding="ascii")
        no_doubles = ["-Wdouble-promotion"] * ("double" not in source)
        options = (*STRICT, *no_doubles, "-O1", "-shared", "-fPIC", "f.c", "-o", "f.so", "-lm")
        subprocess.run((*find_compiler(), *options), cwd=folder, check=True)
        function = ctypes.CDLL(f"{folder}/f.so")[name]

    def call(rows: NDArray[Any], outputs: int) -> NDArray[Any]:
        results = np.empty((len(rows), outputs), rows.dtype)
        for row, result in zip(np.ascontiguousarray(rows), results, strict=True):
            function(row.ctypes, result.ctypes)
        return results

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    errors: dict[str, list[float]] = {"float64": [], "float32": []}
    for formula in read_formulas(parser.parse_args().corpus):
        net = symnet.compile(formula.expr, formula.symbols)
        for dtype, found in errors.items():
            columns = np.array(formula.sample(100), dtype)
            expected, exported = net(*columns).numpy(), built(symnet.to_c(net, dtype=dtype))(columns.T, 1)[:, 0]
            found.append(float(np.abs(exported - expected).max() / np.abs(expected).max()))
    rows = [[dtype, len(found), f"{np.median(found):.1e}", f"{np.max(found):.1e}"] for dtype, found in errors.items()]
    title = (
        f"Exported C under {' '.join(STRICT)}: largest difference from the module on 100 rows, over the largest value"
    )
    print_table(title, ["dtype", "formulas built", "median formula", "worst formula"], rows)


if __name__ == "__main__":
    main()
