"""What the refit flags ask for."""

import time
from collections.abc import Sequence

from hotroute.api import refit
from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.tensors import Feed
from hotroute.model.refitting import model_of, weights_of
from hotroute.runtime.deferred import plan_of, unwrapped
from hotroute.trtexec import flags
from hotroute.trtexec.arguments import Arguments
from hotroute.trtexec.log import log


def is_refittable(arguments: Arguments) -> bool:
    return flags.REFIT in arguments or flags.STRIP_ALL in arguments


def is_stripped(arguments: Arguments) -> bool:
    return any(flag in arguments for flag in (flags.STRIP, flags.WEIGHTLESS, flags.STRIP_ALL))


def refitted(arguments: Arguments, engine: Engine, samples: Sequence[Feed]) -> Engine:
    """The engine to run."""
    if flags.DUMP_REFIT in arguments:
        names = weights_of(model_of(plan_of(engine)).proto)
        log.info("Refittable weights:%s", "".join(f"\n{name}" for name in names))
    if model := arguments[flags.REFIT_FROM]:
        start = time.monotonic()
        refit(engine, model, samples, check=flags.THRESHOLD not in arguments)  # Those flags take the gate's place.
        log.info("Engine refitted from %s in %g sec.", model, time.monotonic() - start)
    elif engine.describe()["stripped"] and flags.SKIP_INFERENCE not in arguments:
        raise Error(f"The engine is stripped of its weights; give {flags.REFIT_FROM.usage}, or {flags.SKIP_INFERENCE}")
    return unwrapped(engine)
