"""Reads a GGUF file's metadata and its list of tensors.

gguf.GGUFReader makes two arrays for each token and each merge, which is too slow to do whenever a model is opened.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# These are struct's codes for GGUF's types of numbers.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]  # in numpy's order
    ggml_type: int
    offset: int  # from the header's `data_start`


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    data_start: int


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._data.read(layout.size))

    def string(self) -> str:
        return self._data.read(_LENGTH.unpack(self._data.read(8))[0]).decode(errors="surrogateescape")

    def value(self) -> Any:
        (kind,), count = self.numbers("I"), 1
        if is_array := kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        values = [self.string() for _ in range(count)] if kind == _STRING else list(self.numbers(_NUMBERS[kind], count))
        return values if is_array else values[0]

    def tensor(self) -> Tensor:
        shape = self.numbers("Q", *self.numbers("I"))[::-1]
        return Tensor(shape, self.numbers("I")[0], self.numbers("Q")[0])


def read_header(path: Path) -> Header | None:
    """Returns None if the file cannot be read as GGUF."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            reader = _Reader(data)
            if data.read(4) != b"GGUF" or reader.numbers("I")[0] not in (2, 3):
                return None
            tensor_count, key_count = reader.numbers("Q", 2)
            metadata = {reader.string(): reader.value() for _ in range(key_count)}
            tensors = {reader.string(): reader.tensor() for _ in range(tensor_count)}
            return Header(metadata, tensors, data.tell() + -data.tell() % metadata.get("general.alignment", 32))
    except (OSError, ArithmeticError, KeyError, TypeError, ValueError, struct.error):
        return None
