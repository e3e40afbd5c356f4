"""The file format of updates, states, checkpoints and models: safetensors with a JSON header and a checksum."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy

from wardround.errors import FileFormatError
from wardround.storage import PathLike, write_atomically
from wardround.study import check_format, compute_json_digest, encode_canonical_json

FORMAT_VERSIONS = {"update": 1, "state": 1, "checkpoint": 1, "memory": 1, "model": 1, "evaluation": 1}
METADATA_KEY = "wardround"
MAX_BYTES = 8 * 2**30  # an update of a fully fine-tuned ViT-B with DistilBERT takes 0.6 GiB


@dataclass(frozen=True, eq=False)
class TensorFile:
    """Named tensors and a JSON header. The checksum detects corruption; the optional signature detects tampering."""

    kind: str
    header: dict[str, Any]
    tensors: dict[str, np.ndarray]
    signature: str = ""

    @cached_property
    def checksum(self) -> str:
        """A digest of the kind, the header and the tensors."""
        tensors = {
            name: [tensor.dtype.str, tensor.shape, hashlib.sha256(np.ascontiguousarray(tensor).data).hexdigest()]
            for name, tensor in self.tensors.items()
        }
        return compute_json_digest([self.kind, self.header, tensors])

    def with_signature(self, signature: str) -> Self:
        """Return a copy with `signature`, without recomputing the checksum."""
        tensor_file = type(self)(self.kind, self.header, self.tensors, signature)
        tensor_file.__dict__["checksum"] = self.checksum
        return tensor_file

    def compute_size(self) -> int:
        """Return the size of the serialized file, in bytes."""
        return len(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the serialized file."""
        check_size(sum(tensor.nbytes for tensor in self.tensors.values()), f"This {self.kind}")
        fields = {"kind": self.kind, "format": FORMAT_VERSIONS[self.kind], "header": self.header}
        fields |= {"checksum": self.checksum, "signature": self.signature}
        # safetensors writes a strided array's buffer in memory order, which would scramble it.
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in self.tensors.items()}
        return safetensors.numpy.save(tensors, {METADATA_KEY: encode_canonical_json(fields).decode()})

    def write(self, path: Path, *, private: bool = False) -> None:
        """Write the file atomically. With `private`, only its owner can read it."""
        with write_atomically(path) as temporary_path:
            temporary_path.touch(0o600 if private else 0o666)
            temporary_path.write_bytes(self.to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes, kind: str | None = None, source: str = "The message") -> Self:
        """As `read`, from bytes. The tensors are copied once; `source` names the bytes in error messages."""
        check_size(len(data), source)
        with _translate_parse_errors(source, kind):
            tensors = safetensors.numpy.load(data)  # which checks the header, but does not return its metadata
            metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
            return cls._from_metadata(metadata, lambda: tensors, kind, source)

    @classmethod
    def read(cls, path: PathLike, kind: str | None = None) -> Self:
        """Read a file, rejecting one that is too large, damaged or, if `kind` is given, of another kind."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileFormatError(f"There is no file at {path}. Check the name.")
        check_size(path.stat().st_size, path)
        with _translate_parse_errors(path, kind), safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return cls._from_metadata(
                file.metadata(), lambda: {name: file.get_tensor(name) for name in names}, kind, path
            )

    @classmethod
    def _from_metadata(
        cls, metadata: dict[str, str], load: Callable[[], dict[str, np.ndarray]], kind: str | None, source: object
    ) -> Self:
        fields = json.loads(metadata[METADATA_KEY])
        check_format(fields["format"], FORMAT_VERSIONS.get(fields["kind"], 0), source)
        tensor_file = cls(fields["kind"], dict(fields["header"]), load(), str(fields["signature"]))
        if tensor_file.checksum != fields["checksum"]:
            raise FileFormatError(f"{source} was altered after it was written: its checksum fails. Ask for it again.")
        if kind and tensor_file.kind != kind:
            raise FileFormatError(
                f"{source} is a wardround {tensor_file.kind} file, not the {kind} file that is needed here."
            )
        return tensor_file


def read_kind(path: PathLike) -> str | None:
    """Return the kind that a file's metadata declares, without loading its tensors; None if it cannot be parsed."""
    path = Path(path).expanduser()
    with suppress(OSError, FileFormatError), _translate_parse_errors(path, None):
        if path.is_file():
            with safetensors.safe_open(path, "numpy") as file:
                return json.loads(file.metadata()[METADATA_KEY])["kind"]
    return None


def check_size(size: int, source: object) -> None:
    """Reject a file of `size` bytes before any of it is loaded. `source` names it in the error message."""
    if size > MAX_BYTES:
        raise FileFormatError(
            f"{source} takes {size / 2**30:.1f} GiB; the limit is {MAX_BYTES / 2**30:g} GiB. Check that it is the "
            "right file, or choose a smaller encoder."
        )


@contextmanager
def _translate_parse_errors(source: object, kind: str | None) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        raise FileFormatError(
            f"{source} is not a wardround {kind or 'file'}, or is truncated. Check the name, or have it sent again."
        ) from None


def add_prefix(prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `tensors` with names under `prefix`, so that several groups can share one file."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def strip_prefix(prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the tensors under `prefix`, with the prefix removed from their names."""
    return {
        name.removeprefix(f"{prefix}/"): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")
    }
