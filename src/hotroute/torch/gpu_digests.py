"""Hashes many spans of a GPU's memory in one launch, at the speed of that memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from hotroute.core.errors import Error

_ALIGNMENT, _CHUNK, _WORDS = 16, 1 << 16, 2048


Spans: TypeAlias = tuple[tuple[int, int], ...]
"""Addresses and byte counts."""

_in_graphs: list[torch.Tensor] = []
"""What the users' CUDA graphs read. Nothing tells when one of them is gone."""


def digests(device: Any, spans: Spans) -> list[int]:
    """One for each span. It waits for the current stream.

    If that stream is being captured, it repeats the last ones, and the graph asserts that they still hold.
    """
    table = _table(device, spans)
    sums = torch.zeros(len(spans), dtype=torch.int64, device=device)
    with torch.cuda.device_of(sums):
        if len(table.chunks):
            _add_hashes[(len(table.chunks),)](table.chunks, sums, _ALIGNMENT, _WORDS)
        if not (sums.is_cuda and torch.cuda.is_current_stream_capturing()):
            table.last = sums, sums.tolist()
        elif table.last is None:
            raise Error("Call the compiled model before you capture it in a CUDA graph")
        else:
            _in_graphs.extend((table.chunks, table.last[0]))
            torch._assert_async((sums == table.last[0]).all(), "hotroute: a weight has changed since the capture")
    return table.last[1]


@dataclass
class _Table:
    chunks: torch.Tensor
    """Each one's span, its offset in that, its address and its bytes. Those shorter than the alignment are the ends."""
    last: tuple[torch.Tensor, list[int]] | None = None
    """The digests, on the GPU and on the host."""


@lru_cache(maxsize=256)
def _table(device: Any, spans: Spans) -> _Table:
    def rows() -> Iterator[tuple[int, int, int, int]]:
        for number, (address, nbytes) in enumerate(spans):
            head = min(-address % _ALIGNMENT, nbytes)
            tail = nbytes - (nbytes - head) % _ALIGNMENT
            for start, end in pairwise(sorted({0, *range(head, tail, _CHUNK), tail, nbytes})):
                yield number, start, address + start, end - start

    return _Table(torch.tensor(list(rows()), dtype=torch.int64, device=device))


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
