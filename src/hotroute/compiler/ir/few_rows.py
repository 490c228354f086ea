"""When a matmul has so few rows that it is a matrix-vector product, as in a step of decoding."""

from hotroute.core.knobs import switch
from hotroute.core.sizes import Size, largest, typical

FUSE_NORMS = switch("fuse.norms", True, "Let a matmul of very few rows compute the norm before it, if that is faster.")
FUSE_LAYERS = switch(
    "fuse.layers", True, "Let a matmul of very few rows compute a small matmul before it, if that is faster."
)

_MOST_ROWS = 4
_MOST_ROWS_EVER = 16
"""Each row reads all of the weights again, so a profile that also serves prompts is not for such a kernel."""


def are_few(rows: Size) -> bool:
    return typical(rows) <= _MOST_ROWS and largest(rows) <= _MOST_ROWS_EVER
