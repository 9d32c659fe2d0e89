"""Find a run's trained numbers among the bytes of a snapshot."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from ..format.spans import Span, spans_within
from .ownership import ordinary_parts

_DTYPES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}
_DTYPES |= {torch.complex64: "float32", torch.complex128: "float64"}


def floating(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """This rank's part of those that can hold a NaN."""
    return [part for part in ordinary_parts(tensors) if part.dtype in _DTYPES and part.numel()]


def addresses_of(tensors: Iterable[torch.Tensor]) -> list[Span]:
    return [
        (start := part.data_ptr(), start + size, dtype)
        for part in ordinary_parts(tensors)
        if (dtype := _DTYPES.get(part.dtype)) and (size := part.nbytes) and (part.is_contiguous() or _is_dense(part))
    ]


def spans_in(storages: Sequence[torch.UntypedStorage], addresses: Iterable[Span]) -> Iterator[tuple[int, Span]]:
    """By the index of each storage, which of its bytes lie at `addresses`."""
    return spans_within([each.data_ptr() for each in storages], [each.nbytes() for each in storages], addresses)


def _is_dense(tensor: torch.Tensor) -> bool:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach == tensor.numel()
