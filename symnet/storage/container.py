"""The file itself: safetensors, with a version, a JSON description, and a checksum over every byte."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from symnet.errors import DamagedFileError, FileAccessError, MissingFileError, SymnetTypeError, SymnetValueError
from symnet.trained_ops.files import replacing

# The newest that can be read. A file has the oldest format that can hold it.
FORMAT = 2
_DESCRIPTION = "description"
# safetensors has no complex128, so a complex tensor is stored as pairs under a name with this prefix.
_COMPLEX = "complex:"
_CHECKSUM_FIELD = b'"sha256":"'
_BLANK_CHECKSUM = "0" * 64


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SymnetTypeError(f"the path must be a string or a Path, not a {type(path).__name__}")
    if "\0" in str(path):
        raise SymnetValueError(f"the path {path!r} holds a null character. Choose another name")
    return Path(path)


def _checksum(content: bytes) -> tuple[slice, bytes]:
    """Where the checksum stands, and what it should be: that of the file with zeros in its place."""
    start = content.index(_CHECKSUM_FIELD) + len(_CHECKSUM_FIELD)
    place = slice(start, start + len(_BLANK_CHECKSUM))
    return place, hashlib.sha256(
        content[:start] + _BLANK_CHECKSUM.encode() + content[place.stop :]
    ).hexdigest().encode()


def write_container(
    path: str | os.PathLike[str], description: Any, tensors: Mapping[str, Tensor], version: int = 1
) -> None:
    text = json.dumps(description, separators=(",", ":")).encode()
    stored = {_DESCRIPTION: torch.frombuffer(bytearray(text), dtype=torch.uint8)}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise SymnetValueError(f"{name} holds no tensor values to save. Load or make the module's weights first")
        copy = tensor.detach().to("cpu", copy=True).contiguous()
        stored[_COMPLEX * copy.is_complex() + name] = torch.view_as_real(copy) if copy.is_complex() else copy
    content = safetensors.torch.save(stored, {"symnet_format": str(version), "sha256": _BLANK_CHECKSUM})
    place, checksum = _checksum(content)
    with replacing(_path(path)) as scratch:
        scratch.write_bytes(content[: place.start] + checksum + content[place.stop :])


def read_container(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Tensor]]:
    file = _path(path)
    try:
        content = file.read_bytes()
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"cannot read {file}: {error.strerror}. Give the path of a file made by symnet.save") from error
    remedy = "Restore it from a copy, or save the module again"
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        version = int(header["__metadata__"]["symnet_format"])
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise DamagedFileError(f"{file} was not made by symnet.save, or its start is damaged. {remedy}") from None
    if version > FORMAT:
        raise DamagedFileError(
            f"{file} has format {version}, which is newer than this version of symnet reads ({FORMAT}). Upgrade symnet"
        )
    try:
        place, checksum = _checksum(content)
        if content[place] != checksum:
            raise ValueError("its checksum does not match")
        stored = safetensors.torch.load(content)
        description = json.loads(stored.pop(_DESCRIPTION).numpy().tobytes())
        tensors = {
            name.removeprefix(_COMPLEX): (
                torch.view_as_complex(tensor) if name.startswith(_COMPLEX) else tensor
            ).clone()
            for name, tensor in stored.items()
        }
    except (ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise DamagedFileError(f"{file} is cut short or damaged ({error}). {remedy}") from None
    return description, tensors
