"""The GPU engine's knobs. Each is declared beside the code that reads it."""

from hotroute.builder import layers, ptxas
from hotroute.builder.branches import STREAMS
from hotroute.builder.placement import REUSE
from hotroute.builder.rehearsal import REHEARSE
from hotroute.builder.timed import BORROW, BUDGET
from hotroute.core.knobs import KnobSet
from hotroute.core.layer_rules import LAYERS
from hotroute.kernels import matmul, tactics, writer
from hotroute.kernels.formulas import FAST_MATH
from hotroute.passes import attention, fuse, layout, rotary, siblings, splitting
from hotroute.passes.precision import PRECISION

KNOBS = KnobSet(
    [
        PRECISION,
        LAYERS,
        layers.MEASURE_RANGES,
        layers.CALIBRATION,
        layers.KEEP,
        FAST_MATH,
        attention.FUSE_ATTENTION,
        fuse.FUSE_EPILOGUES,
        fuse.FUSE_PROLOGUES,
        fuse.FUSE_ROWS,
        fuse.FUSE_POINTWISE,
        fuse.RECOMPUTE,
        siblings.FUSE_GATES,
        rotary.FUSE_ROTARY,
        attention.CAUSAL,
        layout.CHANNELS_LAST,
        layout.PAD_CHANNELS,
        siblings.MERGE_SIBLINGS,
        splitting.SPLIT_INTO_NORM,
        splitting.SPLIT_REDUCTIONS,
        *tactics.TRAITS,
        matmul.UNROLL,
        BUDGET,
        REHEARSE,
        BORROW,
        writer.DEPENDENT,
        writer.RELEASE,
        writer.PREFETCH,
        writer.PRELOAD,
        writer.SPEND_REGISTERS,
        STREAMS,
        ptxas.SEARCH,
        ptxas.KERNELS,
        *ptxas.CONTROLS,
        REUSE,
    ]
)
