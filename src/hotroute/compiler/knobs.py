"""The GPU engine's knobs. Each is declared beside the code that reads it."""

from hotroute.compiler.autotune import ptxas
from hotroute.compiler.autotune.timed import BORROW, BUDGET, PER_KERNEL
from hotroute.compiler.autotune.whole_model_timing import REHEARSE
from hotroute.compiler.codegen import matmul, tactics, writer
from hotroute.compiler.codegen.formulas import FAST_MATH
from hotroute.compiler.fusion import fuse
from hotroute.compiler.ir.few_rows import FUSE_LAYERS, FUSE_NORMS
from hotroute.compiler.link.arena import REUSE
from hotroute.compiler.link.streams import STREAMS
from hotroute.compiler.numerics import layer_inputs, mix, planner, quantize
from hotroute.compiler.numerics.precision import PRECISION
from hotroute.compiler.numerics.weights import WEIGHTS
from hotroute.compiler.passes import attention, layout, masks, rotary, siblings, splitting, upsampling
from hotroute.core.knobs import KnobSet
from hotroute.core.layer_rules import LAYERS

KNOBS = KnobSet(
    [
        PRECISION,
        WEIGHTS,
        LAYERS,
        planner.MEASURE_RANGES,
        layer_inputs.SCALES,
        planner.CALIBRATION,
        mix.KEEP,
        mix.LOSS,
        quantize.ROUND_RESIDUALS,
        FAST_MATH,
        attention.FUSE_ATTENTION,
        fuse.FUSE_EPILOGUES,
        fuse.FUSE_PROLOGUES,
        fuse.FUSE_ROWS,
        FUSE_NORMS,
        FUSE_LAYERS,
        fuse.FUSE_POINTWISE,
        fuse.RECOMPUTE,
        siblings.FUSE_GATES,
        rotary.FUSE_ROTARY,
        attention.CAUSAL,
        masks.SKIP_HIDDEN,
        layout.CHANNELS_LAST,
        layout.PAD_CHANNELS,
        layout.STACK_ROWS,
        upsampling.FOLD_UPSAMPLING,
        siblings.MERGE_SIBLINGS,
        splitting.SPLIT_INTO_NORM,
        splitting.SPLIT_REDUCTIONS,
        *tactics.TRAITS,
        matmul.UNROLL,
        BUDGET,
        REHEARSE,
        PER_KERNEL,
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
