"""The safetensors format: the length of a JSON header, that header, and the tensors' bytes without gaps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from .layout import Layout, PlainBytes, Walk

# By torch's names, in the order in which the library writes them: the widest first, which keeps every tensor aligned.
DTYPES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "uint8": "U8",
    "float4_e2m1fn_x2": "F4",
    "bool": "BOOL",
}
METADATA = "__metadata__"


@dataclass(frozen=True, slots=True)
class Safetensors(Layout):
    records: tuple[tuple[str, str, tuple[int, ...], int], ...]  # each tensor's name, one of `DTYPES`, shape and size
    metadata: Mapping[str, str] | None = None

    def walk(self) -> Walk:
        header: dict[str, object] = {} if self.metadata is None else {METADATA: self.metadata}
        offset = 0
        for name, dtype, shape, size in self.records:
            if DTYPES[dtype] == "F4":  # torch counts pairs of these
                shape = (*shape[:-1], *(2 * last for last in shape[-1:]))
            header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": (offset, offset + size)}
            offset += size
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        yield from PlainBytes(tuple(size for *_, size in self.records)).walk()
