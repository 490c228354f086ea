"""Hashes many spans of a GPU's memory in one launch, at the speed of that memory."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl

_ALIGNMENT, _CHUNK, _WORDS = 16, 1 << 16, 2048


def digests(device: Any, spans: tuple[tuple[int, int], ...]) -> list[int]:
    """One for each address and byte count. It waits for the current stream."""
    chunks, sums = _chunks(device, spans), torch.zeros(len(spans), dtype=torch.int64, device=device)
    if len(chunks):
        with torch.cuda.device_of(sums):
            _add_hashes[(len(chunks),)](chunks, sums, _ALIGNMENT, _WORDS)
    return list(sums.tolist())


@lru_cache(maxsize=256)
def _chunks(device: Any, spans: tuple[tuple[int, int], ...]) -> torch.Tensor:
    """Each one's span, its offset in that, its address and its bytes. Those shorter than the alignment are the ends."""

    def rows() -> Iterator[tuple[int, int, int, int]]:
        for number, (address, nbytes) in enumerate(spans):
            head = min(-address % _ALIGNMENT, nbytes)
            tail = nbytes - (nbytes - head) % _ALIGNMENT
            for start, end in pairwise(sorted({0, *range(head, tail, _CHUNK), tail, nbytes})):
                yield number, start, address + start, end - start

    return torch.tensor(list(rows()), dtype=torch.int64, device=device)


@triton.jit  # type: ignore[untyped-decorator]
def _mixed(words: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """At each offset it is a bijection, so a change of one word always changes the sum."""
    x = words.to(tl.uint64) + (offsets + 1).to(tl.uint64) * 0x1E3779B97F4A7C15
    x = (x ^ (x >> 32)) * 0x3F58476D1CE4E5B9
    x = (x ^ (x >> 29)) * 0x14D049BB133111EB
    return (x ^ (x >> 32)).to(tl.int64)


@triton.jit  # type: ignore[untyped-decorator]
def _add_hashes(chunks: tl.tensor, sums: tl.tensor, alignment: tl.constexpr, block: tl.constexpr) -> None:
    row = chunks + 4 * tl.program_id(0)
    offset, address, nbytes = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    if nbytes < alignment:
        places = tl.arange(0, alignment)
        ends = tl.load(address.to(tl.pointer_type(tl.uint8)) + places, places < nbytes, 0)
        total = tl.sum(_mixed(ends, offset + places))
    else:
        words, count = tl.multiple_of(address.to(tl.pointer_type(tl.int64)), alignment), nbytes // 16 * 2
        parts = tl.zeros([block], tl.int64)
        for start in range(0, count, block):
            lanes = start + tl.arange(0, block)
            parts += _mixed(tl.load(words + lanes, lanes < count, 0), offset + 8 * lanes)
        total = tl.sum(parts)
    tl.atomic_add(sums + tl.load(row), total, sem="relaxed")
