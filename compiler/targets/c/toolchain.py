"""The C compiler, from the system or from pip, and the vectors that this processor and its C library offer."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from symnet.trained_ops.errors import SymnetRuntimeError

# The source is in vectors already, so a higher level would add little but waiting.
_FLAGS = ("-O1", "-shared", "-fPIC", "-fvisibility=default", "-pipe", "-w", "-fno-strict-aliasing")
# Every operation rounds once, whatever options $CC holds.
_IEEE = ("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno")
OPTIONS = (*_FLAGS, *_IEEE)
_LONGEST_BUILD_SECONDS = 600
_LIBRARY = "library.so"
# zig has to know the version that it links against, and a newer one has no faster maths.
_NEWEST_GLIBC = "2.31"
_REMEDY = "Run pip install ziglang, or point CC at gcc or clang"
Command: TypeAlias = tuple[str, ...]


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


def _zig_target() -> str | None:
    """This machine in zig's words. With a target named, zig uses its own headers, and no feature of this processor."""
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if sys.platform == "linux":
        return f"{machine}-linux-gnu.{min(glibc, _NEWEST_GLIBC, key=_numbers)}" if (glibc := glibc_version()) else None
    return {"darwin": f"{machine}-macos", "win32": f"{machine}-windows-gnu"}.get(sys.platform)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def glibc_version() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ") or None
    except (AttributeError, OSError, ValueError):
        return None


def zig_compiler(target: str | None = None) -> Command | None:
    """The clang in the `ziglang` package, as a command that builds a library for `target`; or None without it."""
    package = importlib.util.find_spec("ziglang")
    folder = Path(package.origin).parent if package and package.origin else None
    if folder is None or not (program := shutil.which("zig", path=folder)):
        return None
    target = target or _zig_target() or "native"
    # zig builds each runtime library from source when it is first linked, which takes seconds, so none is linked.
    command = (program, "cc", "-target", target, "-g0", "-s", "-rtlib=none", "-fno-sanitize=undefined")
    if "windows" not in target:
        return command
    runtime = ("-isystem", str(folder / "lib/libc/include/any-windows-any"), str(Path(__file__).with_name("windows.c")))
    # clang would merge a sine and a cosine into a call that only MinGW's runtime has.
    return (*command, "-nostdlib", *runtime, "-lucrtbase", "-fno-builtin-sin", "-fno-builtin-sinf")


def chosen_compiler() -> str:
    return os.environ.get("CC", "").strip()


def find_compilers() -> list[Command]:
    """The command in $CC. Without one, zig and the system's compiler, in the order in which to try them."""
    if chosen := chosen_compiler():
        try:
            program, *options = shlex.split(chosen.replace("\\", "/") if os.name == "nt" else chosen)
        except ValueError:
            return []
        return [(os.path.abspath(path), *options)] if (path := shutil.which(program)) else []
    paths = [path for name in ("cc", "gcc", "clang") if (path := shutil.which(name))]
    found = [command for command in (paths and (os.path.abspath(paths[0]),), zig_compiler()) if command]
    # gcc builds a kernel sooner. On macOS, `cc` may be a stub that opens a window and offers to install one.
    return found if sys.platform == "linux" else found[::-1]


def find_compiler() -> Command:
    if compilers := find_compilers():
        return compilers[0]
    chosen = chosen_compiler()
    cause = f"CC={chosen!r} names none. Correct or unset it" if chosen else f"none was found. {_REMEDY}"
    raise BuildError(f"symnet needs a C compiler for this, and {cause}")


def build_options() -> Command:
    """What every library is built with on this machine."""
    _vector_library()
    return (*OPTIONS, *processor().flags)


def build(command: Command, source: str, zig_cache: Path | None = None) -> bytes:
    """The shared library that `command` makes of `source`. zig keeps its stubs of the C library in `zig_cache`."""
    try:
        with tempfile.TemporaryDirectory(prefix="symnet-") as folder:
            Path(folder, "source.c").write_text(source, encoding="ascii")
            # zig's own cache would keep a copy of every kernel for good.
            caches = {"ZIG_LOCAL_CACHE_DIR": folder, "ZIG_GLOBAL_CACHE_DIR": str(zig_cache or folder)}
            done = subprocess.run(
                (*command, "source.c", "-o", _LIBRARY, *["-lm"] * ("-nostdlib" not in command)),
                cwd=folder,
                env=os.environ | caches,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_LONGEST_BUILD_SECONDS,
            )
            if not done.returncode:
                return Path(folder, _LIBRARY).read_bytes()
            cause = done.stderr.decode(errors="replace").strip()[:600] or f"exit status {done.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise compiler_failure(command, cause)


def compiler_failure(command: Command, cause: str) -> BuildError:
    remedy = "Point CC at one that works, or unset it" if chosen_compiler() else _REMEDY
    return BuildError(f"the C compiler {command[0]} failed: {cause}\n{remedy}")
