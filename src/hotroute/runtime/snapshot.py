"""Puts device memory back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import numpy as np

from hotroute.runtime.device import Device, Memory


@contextmanager
def preserved(device: Device, memories: Sequence[Memory], stream: int) -> Iterator[None]:
    """The copy is kept on the device if that has ample room, and otherwise on the host."""
    memories = [memory for memory in memories if memory.nbytes]
    *starts, nbytes = accumulate((memory.nbytes for memory in memories), initial=0)
    room = device.allocate(nbytes) if 0 < 2 * nbytes <= device.free_bytes() else None
    with ExitStack() as restoring:
        restoring.callback(device.synchronize, stream)
        for memory, start in zip(memories, starts, strict=True):
            if room is None:
                device.download(array := np.empty(memory.nbytes, np.uint8), memory.address, stream)
                restoring.callback(device.upload, memory.address, array, stream)
            else:
                device.copy(room.address + start, memory.address, memory.nbytes, stream)
                restoring.callback(device.copy, memory.address, room.address + start, memory.nbytes, stream)
        yield
