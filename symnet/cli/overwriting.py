"""The check that no command writes over a file that it reads.

Files are compared by device and inode, so links and other spellings of a path are recognised.
"""

import contextlib
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from symnet.errors import SymnetValueError

_OUTPUT_OPTIONS = ("out", "plot")


def _identity(file: Any) -> tuple[int, int] | None:
    """What identifies the regular file behind a path or a stream. Terminals, pipes and devices have None."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        # Resolved first, as it is for writing: missing/../data.csv is data.csv.
        status = os.stat(os.path.realpath(file) if isinstance(file, str | Path) else file.fileno())
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def _inputs(options: Namespace) -> Iterator[tuple[str, Any]]:
    """A description, and the path or stream, of everything that the command may read."""
    if hasattr(options, "data"):
        is_piped = options.data in (None, "-")
        yield ("the table on standard input", sys.stdin) if is_piped else (f"the table {options.data}", options.data)
    if getattr(options, "predict", None):
        yield f"the table {options.predict}", options.predict
    if getattr(options, "covariance", None):
        yield f"the matrix {options.covariance}", options.covariance
    for start in getattr(options, "start_files", ()):
        yield f"the earlier result {start}", start
    if getattr(options, "saved", False):
        yield f"the saved module {options.formula}", options.formula
    if hasattr(options, "ops"):
        yield from ((f"a file of the library {options.ops}", path) for path in Path(options.ops).glob("*"))


def _output_paths(options: Namespace) -> dict[str, str]:
    """By option, the paths to write to."""
    given = {f"--{name}": getattr(options, name, None) for name in _OUTPUT_OPTIONS}
    return {option: path for option, path in given.items() if path not in (None, "", "-")}


def check_outputs(options: Namespace) -> None:
    """Refuse a command whose output would go into one of its inputs, or into its other output."""
    inputs = {identity: what for what, file in _inputs(options) if (identity := _identity(file))}
    paths = _output_paths(options)
    outputs = {f"{option} {path}": path for option, path in paths.items()} | {"standard output": sys.stdout}
    for output, file in outputs.items():
        if (identity := _identity(file)) and identity in inputs:
            raise SymnetValueError(f"{output} would write over {inputs[identity]}. Choose another file for the output")
    if len({os.path.realpath(path) for path in paths.values()}) < len(paths):
        raise SymnetValueError(f"{' and '.join(paths)} name the same file. Give each a file of its own")


def check_piped_input(options: Namespace) -> None:
    """Refuse `cat table.csv | symnet ... --out table.csv`. A pipe hides its source, so the contents are compared."""
    stream: Any = getattr(sys.stdin, "buffer", None)
    for option, path in _output_paths(options).items():
        if not (_identity(path) and hasattr(stream, "peek")):
            continue
        start = stream.peek(1)
        with contextlib.suppress(OSError), open(os.path.realpath(path), "rb") as existing:
            if b"\n" in start and existing.read(len(start)) == start:
                raise SymnetValueError(
                    f"{option} {path} would write over the table that is piped in. Choose another file for the output"
                )
