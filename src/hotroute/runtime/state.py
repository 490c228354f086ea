"""The state that a context keeps on its device, and what each run makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.feeds import bind_sizes, bind_values
from hotroute.core.sizes import Dim, Shape, Size, Sizes, bounds, evaluate, symbols_in
from hotroute.core.tensors import Array, Feed
from hotroute.plan.program import Program
from hotroute.runtime.device import Device, Memory
from hotroute.runtime.loaded import check_guards, no_profile
from hotroute.runtime.schedule import Placement, Storage

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]


class Profile:
    """A program, with what a step needs of it worked out once."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.state = {state.input: state for state in program.state}
        self.specs = {spec.name: spec for spec in program.inputs}
        self.passed = [spec for spec in program.inputs if spec.name not in self.state]
        following = {state.output for state in program.state}
        returned = (size for spec in program.outputs if spec.name not in following for size in spec.shape)
        used = symbols_in((*returned, *sizes_in([step.call for step in program.steps])))
        free = set(program.lengths) - {each.dim for each in used}
        everything = symbols_in(size for spec in program.inputs for size in spec.sizes)
        self.fixed = [each.name for each in everything if each.dim not in free]
        """The symbols whose values a CUDA graph of the program holds."""
        self.lengths = [each.name for size in program.lengths for each in symbols_in([size])]

    def overwritten(self) -> set[str]:
        """The state that a run writes in place, other than by adding rows to its end."""
        program = self.program
        buffers = (program.buffers[number] for step in program.steps for number in step.writes)
        written = {program.inputs[buffer.place].name for buffer in buffers if buffer.space == "state"}
        return {name for name in written if not any(map(_extends, self.specs[name].shape, self.state[name].next))}


class Step(NamedTuple):
    """One run. `before` has shapes of the state, as `KeptState` holds them."""

    profile: Profile
    sizes: Sizes
    before: Shapes


class KeptState:
    """The layers of a model have state of one form. So that a step costs little, one tensor stands for all such."""

    def __init__(self, device: Device, programs: Sequence[Program], storage: Storage) -> None:
        self._device, self._profiles = device, list(map(Profile, programs))
        first = self._profiles[0]
        self.specs = {name: first.specs[name] for name in first.state}
        self._memory = {name: storage.inputs[name] for name in self.specs}
        swapped = (state for state in first.state.values() if state.layout is None)
        self._spare = {state.input: storage.outputs[state.output] for state in swapped}
        self.parity = False
        """Whether the tensors that trade buffers are in their spare ones."""

        forms: dict[object, str] = {}
        self._standing_for: dict[str, str] = {}
        self._capacities: dict[str, dict[int, int]] = {name: {} for name in self.specs}
        for name in self.specs:
            each = [(p.specs[name].shape, p.state[name]) for p in self._profiles]
            self._standing_for[name] = forms.setdefault(tuple((s, x.initial, x.next) for s, x in each), name)
            for shape, state in each:
                sizes = enumerate(zip(shape, state.layout or shape, strict=True))
                self._capacities[name] |= {axis: bounds(room)[1] for axis, (size, room) in sizes if room != size}
        self._forms = list(forms.values())
        self._shapes: Shapes | None = None
        """Of those that stand for others, and of any that differ from theirs. None after a reset."""

    @property
    def moves(self) -> bool:
        """Whether a run changes shapes, addresses or lengths, so that the host must take part in each."""
        return bool(self._spare) or any(self._capacities.values()) or any(p.lengths for p in self._profiles)

    @property
    def memories(self) -> list[Memory]:
        return list(self._memory.values())

    def step(self, passed: Shapes, given: Shapes, values: Feed) -> Step:
        """What the first profile that takes these inputs would do. `given` has state that is to be replaced."""
        refusals = []
        for profile in self._profiles:
            try:
                sizes = bind_values(profile.passed, values) if values else {}
                before = self._shapes
                if before is None:
                    known = sizes | bind_sizes(profile.passed, passed)
                    before = {name: _at(profile.state[name].initial, known) for name in self._forms}
                if given:
                    before = {name: before.get(name, before[other]) for name, other in self._standing_for.items()}
                    before |= given
                sizes |= bind_sizes([*profile.passed, *map(profile.specs.__getitem__, before)], {**passed, **before})
                check_guards(profile.program.guards, sizes)
                return Step(profile, sizes, before)
            except Error as refusal:
                refusals.append(str(refusal))
        raise no_profile(refusals)

    def after(self, step: Step) -> Shapes:
        return {name: _at(step.profile.state[name].next, step.sizes) for name in self._forms}

    def placements(self, step: Step) -> tuple[dict[str, Placement], dict[str, Placement]]:
        """Of the program's inputs and outputs that are state."""
        inputs, outputs, after = {}, {}, self.after(step)
        for name, other in self._standing_for.items():
            inputs[name] = Placement(self._memory[name].address, step.before.get(name, step.before[other]))
            if name in self._spare:
                outputs[step.profile.state[name].output] = Placement(self._spare[name].address, after[other])
        return inputs, outputs

    def replace(self, arrays: Feed, step: Step, stream: int) -> None:
        for name, array in arrays.items():
            self._write(name, array, stream)
        self._shapes = step.before

    def advance(self, after: Shapes) -> None:
        self._shapes = after
        for name, spare in self._spare.items():
            self._memory[name], self._spare[name] = spare, self._memory[name]
        self.parity ^= bool(self._spare)

    def discard(self, step: Step, given: Feed, stream: int) -> bool:
        """Takes back what a failed run has written. False if it may have overwritten rows of which there is no copy."""
        if given:
            self.replace(given, step, stream)
        if self._shapes is None:
            self.reset(stream)
            return True
        if step.profile.overwritten() - given.keys():
            return False
        for name in (name for name, capacities in self._capacities.items() if capacities):
            self._write(name, self.read(name, stream), stream)
        return True

    def reset(self, stream: int) -> None:
        for memory in self._memory.values():
            self._device.fill(memory.address, 0, memory.nbytes, stream)
        self._shapes = None

    def read(self, name: str, stream: int) -> Array:
        if self._shapes is None:
            initial = self._profiles[0].state[name].initial
            return np.zeros([bounds(size)[0] for size in initial], self.specs[name].dtype)
        shape = self._shapes.get(name, self._shapes[self._standing_for[name]])
        whole = self._room(name, shape)
        self._device.download(whole, self._memory[name].address, stream)
        return np.array(whole[tuple(map(slice, shape))])

    def _write(self, name: str, array: Array, stream: int) -> None:
        memory = self._memory[name]
        if self._capacities[name]:
            whole = self._room(name, array.shape)
            whole[tuple(map(slice, array.shape))] = array
            array = whole
        self._device.fill(memory.address, 0, memory.nbytes, stream)
        self._device.upload(memory.address, array, stream)

    def _room(self, name: str, shape: tuple[int, ...]) -> Array:
        capacities = self._capacities[name]
        return np.zeros([capacities.get(axis, size) for axis, size in enumerate(shape)], self.specs[name].dtype)


def _extends(before: Size, after: Size) -> bool:
    """Whether an axis was empty, or gains a number of rows that does not depend on how many it had."""
    own = set(symbols_in([before]))
    return before == 0 or (bool(own) and after != before and own.isdisjoint(symbols_in([after - before])))


def _at(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def sizes_in(value: Any) -> Iterator[Dim]:
    if isinstance(value, Dim):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from sizes_in(item)
    elif is_dataclass(value):
        yield from sizes_in([getattr(value, field.name) for field in fields(value)])
