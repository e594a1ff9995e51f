"""The system's C compiler, and the vectors that this processor and its C library offer."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from symnet.trained_ops.errors import SymnetRuntimeError

# The source is in vectors already, so a higher level would add little but waiting.
_FLAGS = ("-O1", "-shared", "-fPIC", "-fvisibility=default", "-pipe", "-w", "-fno-strict-aliasing")
# Every operation rounds once, whatever options $CC holds.
_IEEE = ("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno")
_LONGEST_BUILD_SECONDS = 600


class BuildError(SymnetRuntimeError):
    """Native code cannot be built or loaded here."""


class Processor(NamedTuple):
    """`abi` is the letter by which the C library's vector functions name this instruction set."""

    vector_bytes: int
    flags: tuple[str, ...]
    abi: str


@functools.cache
def processor() -> Processor:
    """The widest vectors that torch uses here, which $ATEN_CPU_CAPABILITY can narrow."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return Processor(64, ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"), "e")
    if capability == "AVX2":
        return Processor(32, ("-mavx2", "-mfma"), "d")
    return Processor(16, (), "b" if platform.machine() == "x86_64" else "n")


@functools.cache
def _vector_library() -> ctypes.CDLL | None:
    """Kernels find its functions in the process: the compiler may link against an older C library than runs here."""
    try:
        return ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return None


def vector_symbol(function: str, arity: int, width: int) -> str | None:
    """The C library's vector form of a function on floats of `width` bytes, if it has one."""
    target = processor()
    symbol = f"_ZGV{target.abi}N{target.vector_bytes // width}{'v' * arity}_{function}{'f' * (width == 4)}"
    return symbol if hasattr(_vector_library(), symbol) else None


def find_compiler() -> tuple[str, ...]:
    """The command in $CC, or else the first of cc, gcc and clang on the path."""
    if os.name != "posix":
        raise BuildError('the native back end needs Linux or macOS. Use fuse("torch")')
    chosen = os.environ.get("CC", "").strip()
    try:
        commands = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError:
        commands = []
    for program, *options in commands:
        if path := shutil.which(program):
            return (os.path.abspath(path), *options)
    raise BuildError(
        f"the native back end needs a C compiler, and {f'CC={chosen!r} names none' if chosen else 'none was found'}. "
        "Install gcc or clang (apt install gcc, dnf install gcc, or xcode-select --install), "
        'point CC at one, or use fuse("torch")'
    )


def build_command() -> tuple[str, ...]:
    """The whole command, which turns `source.c` into `library.so`."""
    linking = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-lm",)
    _vector_library()
    files = ("source.c", "-o", "library.so")
    return (*find_compiler(), *_FLAGS, *_IEEE, *processor().flags, *files, *linking)


def build(command: tuple[str, ...], source: str) -> bytes:
    """The shared library that `command` makes of `source`."""
    try:
        with tempfile.TemporaryDirectory(prefix="symnet-") as folder:
            Path(folder, "source.c").write_text(source, encoding="ascii")
            done = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LONGEST_BUILD_SECONDS
            )
            if not done.returncode:
                return Path(folder, "library.so").read_bytes()
            cause = done.stderr.decode(errors="replace").strip()[:600] or f"exit status {done.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise compiler_failure(command, cause)


def compiler_failure(command: tuple[str, ...], cause: str) -> BuildError:
    return BuildError(
        f"the C compiler {command[0]} failed: {cause}\n"
        'Install gcc or clang with the C library\'s headers, point CC at one that works, or use fuse("torch")'
    )
