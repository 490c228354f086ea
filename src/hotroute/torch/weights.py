"""Tells whether a tensor still holds the values that an engine took as constants.

PyTorch keeps no record of a write by a raw address, by another process or by the replay of a CUDA graph. So each call
hashes the weights where they lie.
"""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch
import xxhash

Stamp: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], Any]
Span: TypeAlias = tuple[int, int]
"""An address and a byte count."""

_BYTES_PER_THREAD = 8 << 20


def stamps(tensors: Sequence[torch.Tensor]) -> list[Stamp]:
    """Equal stamps mean equal values. On a GPU this waits for the current stream.

    A stamp covers how the tensor views its memory, since Dynamo's guards do not look at a parameter a second time.
    """
    spans: dict[Any, list[Span]] = {}
    for tensor in tensors:
        spans.setdefault(tensor.device, []).append(_span(tensor))
    digests = {device: iter(_digests(device, tuple(each))) for device, each in spans.items()}
    return [(next(digests[x.device]), x.shape, x.stride(), x.dtype) for x in tensors]


def _span(tensor: torch.Tensor) -> Span:
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.itemsize


def _digests(device: Any, spans: tuple[Span, ...]) -> list[int]:
    if device.type == "cuda":
        from hotroute.torch.gpu_digests import digests

        return digests(device, spans)
    threads = min(torch.get_num_threads(), sum(nbytes for _, nbytes in spans) // _BYTES_PER_THREAD)
    if threads < 2:
        return list(map(_digest, spans))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(_digest, spans))


def _digest(span: Span) -> int:
    hasher = xxhash.xxh3_64()
    hasher.update(memoryview((ctypes.c_char * span[1]).from_address(span[0])))  # It releases the GIL.
    return int(hasher.intdigest())
