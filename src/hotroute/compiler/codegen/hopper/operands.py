"""How TMA copies the operands of a warp-specialised matmul: plain matrices, and the windows of a convolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hotroute.compiler.codegen.hopper.printer import CudaPrinter
from hotroute.compiler.codegen.regroup import segments
from hotroute.compiler.codegen.strided import Strided, strided, strides_of
from hotroute.compiler.ir.groups import Contraction, Image
from hotroute.compiler.ir.scalar import Expr, Load, Rewriter, variable
from hotroute.core.sizes import Size, always_le, ceil_div, is_multiple, product, round_up, total, unflatten
from hotroute.core.tensors import DType
from hotroute.plan.program import Im2col, MapLayout, Pointer, TensorMap

_CORNER_BITS = {1: 16, 2: 8, 3: 5}
"""By the number of spatial axes: the bits that a descriptor has for each corner, and a copy for each tap's offset."""
_LONGEST_STRIDE = 8
_MOST_SEGMENTS = 8


class LeftSegment(NamedTuple):
    """A part of the left operand, from `start` in K: `taps` runs of channels, which lie `pitch` apart in K."""

    source: TensorMap
    start: int = 0
    taps: int = 1
    pitch: Size = 0

    @property
    def channels(self) -> Size:
        return self.source.shape[-1]

    def steps(self, depth: int) -> Size:
        """A run's last step is filled up with zeros, which meet the weights of what follows it in K."""
        return self.taps * ceil_div(self.channels, depth)


@dataclass(frozen=True)
class Operands:
    """The left operand is the windows of an `image`, or one or more matrices side by side."""

    left: tuple[LeftSegment, ...]
    right: Strided
    image: Image | None = None

    def steps(self, depth: int) -> Size:
        return total(segment.steps(depth) for segment in self.left)


def operands_of(group: Contraction) -> Operands | None:
    if not always_le(1, group.k) or not is_multiple(group.n, 32) or group.must_not_overlap:
        return None
    if group.batch != 1:
        return _batched(group)
    if (right := strided(group.right, "n", "k")) is None or not _is_matrix(right):
        return None
    unit, parts = 16 // right.dtype.itemsize, []
    for start, length, value in segments(group)[: _MOST_SEGMENTS + 1]:
        if (
            (left := _rows(value, group.m, length)) is None
            or not _is_matrix(left)
            or start % unit
            or not always_le(1, length)
        ):
            return _windows(group.image, right) if group.image else None
        base = _base(left.operand, left.start, left.dtype)
        parts.append(LeftSegment(TensorMap(base, left.dtype, (group.m, length), (left.row, 1), ()), start))
    return Operands(tuple(parts), right) if len(parts) <= _MOST_SEGMENTS else None


def _batched(group: Contraction) -> Operands | None:
    """The right operand's descriptor has no axis to spare, so its matrices must follow each other as one."""
    first = Rewriter({"b": 0})
    left, right = _rows(first(group.left), group.m, group.k), strided(first(group.right), "n", "k")
    pitches = [found[1][0] for x in (group.left, group.right) if (found := strides_of(x, ["b"]))]
    if not (left and right and _is_matrix(left) and _is_matrix(right) and len(pitches) == 2):
        return None
    unit = 16 // left.dtype.itemsize
    if pitches[1] != group.n * right.row or not (always_le(1, pitches[0]) and is_multiple(pitches[0], unit)):
        return None
    base, shape = _base(left.operand, left.start, left.dtype), (group.batch, group.m, group.k)
    return Operands((LeftSegment(TensorMap(base, left.dtype, shape, (pitches[0], left.row, 1), ())),), right)


def _rows(value: Expr, count: Size, length: Size) -> Strided | None:
    """A single row has no stride, and a descriptor needs one."""
    access = strided(value, "m", "k")
    return replace(access, row=round_up(length, 16)) if access and count == 1 else access


def _is_matrix(access: Strided | None) -> bool:
    return access is not None and access.aligned and isinstance(access.start, int)


def _base(operand: int, start: Size, dtype: DType) -> Pointer:
    assert isinstance(start, int)
    return Pointer(operand, start * dtype.itemsize)


def _with_rows_as_channels(image: Image) -> Image:
    """The same windows, one pixel wide, over an image whose pixels overlap. Few channels then still fill a step."""
    *outer, width, channels = image.shape
    (taps, stride, out), axis = (image.kernel[-1], image.strides[-1], image.out[-1]), len(outer)
    if image.before[-1] != 0 or image.dilations[-1] != 1 or not always_le((out - 1) * stride + taps, width):
        return image
    place = variable(f"a{axis + 1}", taps * channels)
    column = variable(f"a{axis}", out) * stride + place // channels
    pixel = Rewriter({f"a{axis}": column, f"a{axis + 1}": place % channels})(image.pixel)
    if strides_of(pixel, [f"a{axis}", f"a{axis + 1}"]) is None:
        return image
    kernel, strides = (*image.kernel[:-1], 1), (*image.strides[:-1], 1)
    return replace(image, shape=(*outer, out, taps * channels), pixel=pixel, kernel=kernel, strides=strides, spare=0)


def _windows(given: Image, right: Strided) -> Operands | None:
    image = _with_rows_as_channels(given)
    spacing = (given.kernel[-1] + given.spare) * given.shape[-1] // image.kernel[-1]
    pixel, space, taps = image.pixel, image.shape[1:-1], product(image.kernel)
    found = strides_of(pixel, [f"a{axis}" for axis in range(len(image.shape))])
    if not isinstance(pixel, Load) or found is None or len(space) not in _CORNER_BITS or image.spare != 0:
        return None
    start, (*pitches, step) = found
    pitches = [pitch or 16 for pitch in pitches]  # an axis of size 1 has none
    unit, reach = 16 // pixel.dtype.itemsize, 2 ** (_CORNER_BITS[len(space)] - 1)
    lower = tuple(-before for before in image.before)
    ends = zip(image.out, image.strides, lower, space, strict=True)
    upper = tuple((out - 1) * stride + 1 + low - size for out, stride, low, size in ends)
    spans = ((taps - 1) * dilation for taps, dilation in zip(image.kernel, image.dilations, strict=True))
    in_reach = all(always_le(-reach, x) and always_le(x, reach - 1) for x in (*lower, *upper, *spans))
    aligned = all(is_multiple(x, unit) and always_le(0, x) for x in (start, *pitches, spacing))
    if not (in_reach and aligned and step == 1 and isinstance(start, int) and max(image.strides) <= _LONGEST_STRIDE):
        return None
    if not isinstance(taps, int) or not all(always_le(1, size) for size in image.shape[1:]):
        return None
    base, windows = _base(pixel.operand, start, pixel.dtype), Im2col(lower, upper, image.strides)
    recipe = TensorMap(base, pixel.dtype, image.shape, (*pitches, 1), (), windows)
    return Operands((LeftSegment(recipe, 0, taps, spacing),), right, image)


class Copies:
    """The producer's sections of the template, for tiles that `share` cuts in parts among a cluster's blocks."""

    def __init__(self, p: CudaPrinter, group: Contraction, operands: Operands, block: tuple[int, int, int]) -> None:
        """`block` has the rows, columns and depth that one copy moves."""
        self.p, self.operands, (rows, columns, self.depth) = p, operands, block
        right, item = operands.right, operands.right.dtype.itemsize
        self._batch, n, k = ["b"] * (group.batch != 1), group.batch * group.n, group.k
        rank = len(operands.left[0].source.shape)
        outer = (1, rows) if self._batch else (rows, *[1] * (rank - 2))
        lefts = [replace(segment.source, block=(*outer, self.depth)) for segment in operands.left]
        # Row 8j + 2q + e of each 32 in shared memory is row 8q + 2j + e of the matrix.
        shape, strides = (n // 32, 4, 4, 2, k), (32 * right.row, 2 * right.row, 8 * right.row, right.row, 1)
        base = _base(right.operand, right.start, right.dtype)
        recipes = [*lefts, TensorMap(base, right.dtype, shape, strides, (columns // 32, 4, 4, 2, self.depth))]
        self._maps = list(map(p.descriptor, recipes))
        swizzle = {32: 1, 64: 2, 128: 3}[self.depth * item]
        by_name = sorted(zip(self._maps, recipes, strict=True), key=lambda pair: pair[0])
        self.layouts = [MapLayout(item.bit_length() - 1, swizzle, recipe.block) for _, recipe in by_name]
        p.declare("step", "own_step", "m")

    def _in_each_segment(self, write: Callable[[str, LeftSegment, Size, Size], None]) -> None:
        """Calls `write` with each segment's map, and this step's tap and first channel, under a test of the step."""
        first: Size = 0
        for name, segment in zip(self._maps, self.operands.left, strict=False):
            steps, slices = segment.steps(self.depth), ceil_div(segment.channels, self.depth)
            test = f"if (unsigned(step - {self.p.size(first)}) < {self.p.size(steps)}) " * (len(self._maps) > 2)
            with self.p.block(test):
                self.p.line(f"const int own_step = step - {self.p.size(first)};")
                tap, number = unflatten(variable("own_step", steps), (segment.taps, slices))
                write(name, segment, tap, number * self.depth)
            first += steps

    def copy_right(self, multicast: bool) -> None:
        def write(_: str, segment: LeftSegment, tap: Size, channel: Size) -> None:
            k = self.p.size(segment.start + tap * segment.pitch + channel)
            self._copy(self._maps[-1], [k, "0", "0", "0", "(b * columns + n) / 32"], multicast)

        self._in_each_segment(write)

    def locate_left(self) -> None:
        """Defines the corner of the first window. A row past the last lies in an image that does not exist."""
        if image := self.operands.image:
            rest = "m"
            for axis in reversed(range(len(image.out))):
                out, before = self.p.size(image.out[axis]), self.p.size(image.before[axis])
                self.p.line(f"const int corner{axis} = {rest} % {out} * {image.strides[axis]} - {before};")
                rest = self.p.named(f"{rest} / {out}")
            self.p.line(f"const int image = {rest};")

    def copy_left(self, multicast: bool) -> None:
        def write(name: str, _: LeftSegment, tap: Size, channel: Size) -> None:
            if (image := self.operands.image) is None:
                return self._copy(name, [self.p.size(channel), "m", *self._batch], multicast)
            taps = zip(unflatten(tap, image.kernel), image.dilations, strict=True)
            offsets = [self.p.size(each * dilation) for each, dilation in taps]
            corners = [f"corner{axis}" for axis in range(len(offsets))]
            self._copy(name, [self.p.size(channel), *corners[::-1], "image"], multicast, offsets[::-1])

        self._in_each_segment(write)

    def _copy(self, name: str, coordinates: Sequence[str], multicast: bool, offsets: Sequence[str] = ()) -> None:
        """One TMA instruction. Coordinates and im2col offsets are innermost first."""
        operands = ['"r"(to)', f'"l"(&{name})', '"r"(barrier)']

        def listed(form: str, values: Sequence[str]) -> str:
            operands.extend(map(form.format, values))
            return ", ".join(f"%{number}" for number in range(len(operands) - len(values), len(operands)))

        opcode = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global{'.im2col' * bool(offsets)}"
        opcode += f".mbarrier::complete_tx::bytes{'.multicast::cluster' * multicast}"
        short = '"h"((unsigned short){})'
        text = f"""{opcode} [%0], [%1, {{{listed('"r"(int({}))', coordinates)}}}], [%2]"""
        text += f", {{{listed(short, offsets)}}}" if offsets else ""
        text += f", {listed(short, ['3'])}" if multicast else ""
        self.p.line(f'asm volatile("{text};" :: {", ".join(operands)} : "memory");')
