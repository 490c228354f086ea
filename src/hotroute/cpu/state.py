"""State on the CPU, where it is arrays that each run replaces."""

from collections.abc import Mapping

import numpy as np

from hotroute.core.options import BuildOptions
from hotroute.core.tensors import Array, Feed
from hotroute.model import Model
from hotroute.model.growth import grows


def initial_state(model: Model, options: BuildOptions, passed: Feed) -> dict[str, Array]:
    """Zeros. An open axis is as short as a profile allows, unless it does not grow and `passed` gives its size."""
    state, named, batches = dict(options.state), dict[object, int](), set[object]()
    for declared in model.inputs:
        if declared.name in passed and declared.shape:
            named |= {
                size: n
                for size, n in zip(declared.shape, np.shape(passed[declared.name]), strict=False)
                if not isinstance(size, int | None)
            }
            batches.add(declared.shape[0])
    outputs, found = {declared.name: declared.shape or () for declared in model.outputs}, {}
    for declared in (each for each in model.inputs if each.name in state):
        least = [profile[declared.name][0] for profile in options.profiles if declared.name in profile]
        stated = declared.shape if declared.shape is not None else (None,) * len(least[0] if least else ())
        shape = []
        for axis, size in enumerate(stated):
            if size in named and (size in batches or outputs[state[declared.name]][axis : axis + 1] == (size,)):
                size = named[size]
            if not isinstance(size, int):
                is_batch = not least and axis == 0 and not grows(model, declared.name, axis)
                size = min((each[axis] for each in least), default=int(is_batch))
            shape.append(size)
        found[declared.name] = np.zeros(shape, declared.outer_type(options.io))
    return found


def split(outputs: Feed, state: Mapping[str, str]) -> tuple[dict[str, Array], dict[str, Array]]:
    """A run's results, and the next state."""
    results = {name: array for name, array in outputs.items() if name not in state.values()}
    return results, {name: outputs[output] for name, output in state.items()}
