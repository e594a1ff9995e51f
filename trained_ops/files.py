"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from symnet.errors import FileAccessError, SymnetError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a scratch path to write to, which takes the place of `path` only if the block succeeds."""
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".symnet-{secrets.token_hex(8)}{target.suffix}"
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.is_file():
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    except SymnetError:
        raise
    except OSError as error:
        raise FileAccessError(
            f"cannot write {os.fspath(path)}: {error.strerror or error}. "
            "Check that its folder exists, is writable and has room"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
