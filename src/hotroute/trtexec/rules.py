"""Which flags go together. All of it is checked before any work starts."""

from collections.abc import Iterator
from typing import Any

from hotroute.cli import outputs
from hotroute.core.errors import Error
from hotroute.trtexec import flags
from hotroute.trtexec.arguments import Arguments, Flag


def is_sweep(arguments: Arguments) -> bool:
    return flags.EXPRESSION in arguments or flags.EXPRESSION_FILE in arguments


def check(arguments: Arguments) -> None:
    for message in _usage_errors(arguments):
        raise Error(message)


def check_paths(arguments: Arguments) -> None:
    """Refuses a file that cannot be written, or that the command also uses for something else."""
    used = [arguments[flag] for flag in (flags.ONNX, flags.LOAD_ENGINE, flags.REFIT_FROM, flags.EXPRESSION_FILE)]
    used.append(arguments[flags.CALIBRATION])
    outputs.protect_models([arguments[flags.ONNX], arguments[flags.REFIT_FROM]])
    for pair in arguments.blocks(flags.PAIR):
        used += [file for flag in flags.PAIR.claims for file in (pair[flag] or {}).values()]
    for flag in flags.WRITTEN:
        if (file := arguments[flag]) is None or (flag is flags.CACHE and not is_sweep(arguments)):
            continue
        outputs.check(file, used, str(flag))
        used.append(file)
    for file in (arguments[flags.SAVE_DEBUG] or {}).values():
        outputs.check(file, used, str(flags.SAVE_DEBUG))
        used.append(file)


def ignored_flags(arguments: Arguments) -> Iterator[tuple[Flag[Any], str]]:
    """The flags that will have no effect, and why."""
    yield from ((flag, flag.help) for flag in arguments.among(flags.INERT))
    if flags.LOAD_ENGINE in arguments:
        yield from ((flag, "the engine is loaded, not built") for flag in arguments.among(flags.BUILD))
    if flags.SKIP_INFERENCE in arguments:
        used = None if flags.LOAD_ENGINE in arguments else flags.INPUTS  # A build calibrates on them.
        yield from ((flag, "inference is skipped") for flag in arguments.among(flags.INFERENCE) if flag is not used)
    if flags.ROUTE in arguments and is_sweep(arguments):
        yield flags.ROUTE, "a sweep takes fixed knobs from its expression"
    if flags.TIMING_CACHE in arguments and flags.NO_CACHE in arguments:
        yield flags.TIMING_CACHE, f"{flags.NO_CACHE} overrides it"


def _usage_errors(arguments: Arguments) -> Iterator[str]:
    if flags.ONNX not in arguments and flags.LOAD_ENGINE not in arguments:
        yield f"There is no model; give {flags.ONNX.usage} or {flags.LOAD_ENGINE.usage}"
    for one, other in (
        (flags.LOAD_ENGINE, flags.SAVE_ENGINE),
        (flags.EXPRESSION, flags.EXPRESSION_FILE),
        (flags.STREAMS, flags.OLD_STREAMS),
    ):
        if one in arguments and other in arguments:
            yield f"{one} and {other} cannot be used together; keep one"
    if arguments[flags.DEVICE] and arguments[flags.KIND] in ("cpu", "sim"):
        yield f"{flags.DEVICE} names a GPU, but {flags.KIND} is {arguments[flags.KIND]}; keep one"
    if flags.CALIBRATION in arguments and is_sweep(arguments):
        yield f"A sweep calibrates each route on {flags.INPUTS}, so it cannot take {flags.CALIBRATION}"
    if flags.CACHE_MISS in arguments and (flags.TIMING_CACHE not in arguments or is_sweep(arguments)):
        yield f"{flags.CACHE_MISS} needs {flags.TIMING_CACHE}, and one build"
    if -1 < arguments[flags.DURATION] < 0:
        yield f"{flags.DURATION} must be -1, or at least 0"
    for pool in arguments[flags.POOLS] or ():
        if pool not in ("workspace", "tacticSharedMem"):
            reason = flags.NO_DLA if pool.startswith("dla") else "the pools are workspace and tacticSharedMem"
            yield f"Cannot use the pool {pool} of {flags.POOLS}: {reason}"
    yield from _accuracy_usage_errors(arguments)
    yield from _sweep_usage_errors(arguments)


def _accuracy_usage_errors(arguments: Arguments) -> Iterator[str]:
    given = arguments.among(flags.ACCURACY)
    if not given or (given == [flags.IGNORED] and is_sweep(arguments)):
        return
    pairs = arguments.blocks(flags.PAIR)
    if flags.PAIR in arguments and len(pairs) < 2:
        yield f"{flags.PAIR} needs at least two pairs; for one, leave it out"
    if flags.PAIR in arguments and not all(flag in pair for pair in pairs for flag in flags.PAIR.claims):
        yield f"Each {flags.PAIR} must be followed by one {flags.INPUTS} and one {flags.REFERENCES}"
    if (arguments[flags.THRESHOLD] or 0) <= 0:
        yield f"{given[0]} needs a value above 0 for {flags.THRESHOLD}"
    if arguments[flags.METRIC] != "l0" and (flags.ATOL in arguments or flags.RTOL in arguments):
        yield f"{flags.ATOL} and {flags.RTOL} apply only to {flags.METRIC}=l0"
    if flags.REFERENCES not in pairs[0]:
        if not is_sweep(arguments):
            yield f"{given[0]} needs {flags.REFERENCES}"
    elif flags.INPUTS not in pairs[0]:
        yield f"{flags.REFERENCES} needs the {flags.INPUTS} that they are the answers to"
    elif flags.SKIP_INFERENCE in arguments:
        yield f"{flags.REFERENCES} cannot be checked with {flags.SKIP_INFERENCE}; keep one"
    elif is_sweep(arguments) and flags.SAVE_ENGINE not in arguments and flags.DRY_RUN not in arguments:
        yield f"A sweep with {flags.REFERENCES} needs {flags.SAVE_ENGINE}"


def _sweep_usage_errors(arguments: Arguments) -> Iterator[str]:
    if not is_sweep(arguments):
        yield from (f"{flag} needs {flags.EXPRESSION}" for flag in arguments.among(flags.TUNING))
        return
    for flag in (flags.LOAD_ENGINE, flags.SKIP_INFERENCE):
        if flag in arguments:
            yield f"A sweep builds and runs every route, so it cannot take {flag}"
    for flag in (flags.REFIT_FROM, flags.DUMP_REFIT):
        if flag in arguments:
            yield f"A sweep cannot take {flag}; save its engine, and give that to {flags.LOAD_ENGINE}"
    if flags.SAVE_ALL in arguments and flags.SAVE_ENGINE not in arguments:
        yield f"{flags.SAVE_ALL} needs {flags.SAVE_ENGINE}"
    search = arguments[flags.SEARCH]
    if flags.DRY_RUN in arguments and search not in ("fast", "full"):
        yield f"{flags.DRY_RUN} cannot list a {search} search, which depends on its results; use fast or full"
    if search.startswith("mixed") and arguments[flags.CACHE] is None:
        yield f"A {search} search needs a {flags.CACHE}"
