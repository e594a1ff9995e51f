"""Built libraries, kept per user. An entry is the library followed by a checksum of it and its key."""

import contextlib
import ctypes
import hashlib
import os
import platform
import stat
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from symnet.trained_ops.files import replacing

from .toolchain import (
    BuildError,
    Command,
    build,
    build_options,
    chosen_compiler,
    compiler_failure,
    find_compiler,
    find_compilers,
    glibc_version,
)

_IS_WINDOWS = os.name == "nt"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Past this many entries, the older half goes. A small formula's entry is about 16 kB.
_MOST_ENTRIES = 4096
# A function that is added to every source, to tell a library that was built from it.
_MARK = "symnet_was_built"
# Never unloaded: a plan holds its kernel's bare address.
_loaded: dict[str, ctypes.PyDLL] = {}


def cache_root() -> Path:
    if chosen := os.environ.get("SYMNET_CACHE_DIR"):
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("symnet", appauthor=False)


def _private_folder(name: str) -> Path | None:
    """A folder of the cache, unless it cannot be made or someone else could put code in it."""
    try:
        folder = cache_root().absolute() / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    is_shared = not _IS_WINDOWS and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder if _is_own(status) and not is_shared else None


def _is_own(status: os.stat_result) -> bool:
    # Windows reports neither an owner nor a mode, and keeps a user's cache folder private by itself.
    return _IS_WINDOWS or status.st_uid == os.geteuid()


def _key(options: Command, source: str) -> str:
    """The options name the processor's instruction set. The compiler is no part of it, so that none need be there."""
    setting = (options, sys.platform, platform.machine(), glibc_version())
    return hashlib.sha256(f"{setting!a}\n{source}".encode()).hexdigest()[:40]


def _checksum(key: str, library: bytes) -> bytes:
    return hashlib.sha256(key.encode() + library).digest()


def _read(path: Path, key: str) -> bytes | None:
    try:
        with path.open("rb") as file:
            entry = file.read() if _is_own(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    library, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
    return library if checksum == _checksum(key, library) else None


def _store(path: Path, key: str, library: bytes) -> None:
    # A cache that cannot be written costs only time.
    with contextlib.suppress(OSError):
        with replacing(path) as scratch:
            scratch.write_bytes(library + _checksum(key, library))
        entries = [entry for entry in os.scandir(path.parent) if entry.name.endswith((path.suffix, ".dll"))]
        if len(entries) > _MOST_ENTRIES:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[: len(entries) // 2]:
                with contextlib.suppress(OSError):
                    os.unlink(entry)


def _is_cut_short(library: bytes) -> bool:
    """Whether a 64-bit ELF file ends before its table of sections does. Loading it would kill the process."""
    if not library.startswith(b"\x7fELF\x02") or len(library) < 64:
        return False
    start, size, count = struct.unpack_from("=Q10xHH", library, 40)
    return bool(start + size * count > len(library))


def _open(library: bytes, key: str, folder: Path | None) -> ctypes.PyDLL:
    """Load a private copy of the checked bytes, so that no later change to the cache can reach this process."""
    # Either place may be read-only, or forbid running code.
    for place in (folder, None) if _IS_WINDOWS else (None, folder):
        try:
            if _IS_WINDOWS:
                return ctypes.PyDLL(str(_lasting_copy(library, place or Path(tempfile.gettempdir()))))
            with tempfile.NamedTemporaryFile(prefix=f"symnet-{key}-", dir=place) as copy:
                copy.write(library)
                copy.flush()
                return ctypes.PyDLL(copy.name)
        except OSError as error:
            cause = error
    raise BuildError(
        f"a native kernel cannot be loaded ({cause}). Check that the C compiler builds for this machine, "
        "or set SYMNET_CACHE_DIR to a folder from which code may run"
    )


def _lasting_copy(library: bytes, folder: Path) -> Path:
    """Windows lets nobody change or delete a library that is loaded, so processes share one copy."""
    path = folder / f"symnet-{hashlib.sha256(library).hexdigest()[:40]}.dll"
    if not (path.exists() and path.read_bytes() == library):
        # Another process may have written and loaded it meanwhile.
        with contextlib.suppress(OSError), replacing(path) as scratch:
            scratch.write_bytes(library)
    return path


def _build_and_open(options: Command, source: str, key: str, folder: Path | None) -> tuple[bytes, ctypes.PyDLL]:
    """With the first compiler that works: the system's may lack the C library's headers."""
    errors = []
    for compiler in find_compilers() or [find_compiler()]:
        try:
            zig_cache = _private_folder("zig") if "zig" in " ".join(compiler) else None
            library = build((*compiler, *options), source, zig_cache)
            if _MARK.encode() not in library or _is_cut_short(library):
                raise compiler_failure(compiler, "what it wrote is not the library that was asked for")
            return library, _open(library, key, folder)
        except BuildError as error:
            errors.append(error)
    raise errors[-1]


def load(source: str, options: Command = (), headers: Path | None = None) -> ctypes.PyDLL:
    """The library built from `source`: from the cache if it is there and whole, and otherwise built and stored."""
    folder, options = _private_folder("kernels"), (*build_options(), *options)
    source = f"{source}\nvoid {_MARK}(void) {{}}\n"
    key = name = _key(options, source)
    # A user who names a compiler gets that compiler's build.
    if chosen := chosen_compiler():
        name += f"-{hashlib.sha256(os.fsencode(chosen)).hexdigest()[:8]}"
    if folder is None and name in _loaded:
        return _loaded[name]
    cached = _read(folder / f"{name}.so", key) if folder else None
    if folder and not cached and not find_compilers():
        cached = next(filter(None, (_read(path, key) for path in sorted(folder.glob(f"{key}*.so")))), None)
    if cached:
        return _loaded.get(name) or _loaded.setdefault(name, _open(cached, key, folder))
    library, loaded = _build_and_open((*options, f"-I{headers}") if headers else options, source, key, folder)
    # Only now, since what a broken compiler wrote would otherwise outlast its repair.
    if folder:
        _store(folder / f"{name}.so", key, library)
    return _loaded.setdefault(name, loaded)


def stored(key: str, suffix: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from the cache if it is there and whole. `key` has to be a hash of all that decides it."""
    folder = _private_folder("programs")
    if folder and (cached := _read(folder / f"{key}{suffix}", key)):
        return cached
    made = make()
    if folder:
        _store(folder / f"{key}{suffix}", key, made)
    return made
