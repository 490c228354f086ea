"""ONNX Runtime's `Resize` copies a tensor whose shape it would not change, and crops no axis whose scale is 1.

With `antialias`, which means nothing unless an axis shrinks, it copies each axis that keeps its size.
A run in which this matters resizes one axis at a time, beside a new axis that is doubled so that the shape changes.
"""

import numpy as np

from hotroute.model.ort.departures.writer import Writer

_NUDGE = 1 + 2**-21
"""A crop's coordinates do not depend on its scale. This moves one off 1, and outweighs the rounding of a quotient."""


def same_size(w: Writer) -> str | None:
    transform = w.attribute("coordinate_transformation_mode")
    if transform == "tf_crop_and_resize" and w.input(1):
        return _cropped(w)
    if transform in ("align_corners", "tf_crop_and_resize"):
        return None
    return _fitted(w) if w.input(3) else _scaled(w)


def _scaled(w: Writer) -> str | None:
    x, given, is_by_axis = w.input(0), w.input(2 if w.opset >= 11 else 1), w.attribute("antialias")
    scales = w.scope.elements(given) if given else np.array(w.attribute("scales", []), np.float32)
    if scales is not None:
        may_keep = (scales >= 1) & (scales < 1.5)  # Other scales keep only an axis of one element.
        if not (may_keep & (scales != 1)).any() or not (is_by_axis or may_keep.all()):
            return None
    shape, operand = w("Shape", x), given or w.constant(w.attribute("scales"), np.float32)
    old, factors = w.cast(shape, np.float32), _for_all_axes(w, operand, shape, 1)
    new = w("Floor", w("Mul", old, factors))

    def exact() -> str:
        if given:
            flat = w.by_axis(x, shape, lambda axis, rows: _along_rows(w, rows, w("Gather", factors, axis)))
        else:  # The scales are an attribute.
            flat = x
            for axis, scale in enumerate(w.attribute("scales")):
                rows = w("Transpose", w.reshape(flat, w("Gather", shape, w.constant([axis])), -1), perm=[1, 0])
                flat = w("Gather", w.again(_as_image(w, rows), scales=[1.0, 1.0, 2.0, scale]), w.constant(0), axis=2)
        return w("Reshape", flat, w.cast(new, np.int64))

    growth = w("Sub", new, old)
    copied = w("Not", w.cast(growth, bool) if is_by_axis else _any(w, growth))
    is_missed = _any(w, w("And", copied, w.cast(w("Sub", factors, w.constant(1, np.float32)), bool)))
    is_empty = _any(w, w("Not", w.cast(new, bool)))
    return w.choose(w("And", is_missed, w("Not", is_empty)), exact, w.again)


def _fitted(w: Writer) -> str | None:
    """Keeping the aspect ratio may scale a short axis by less than an element, which `scales` cannot always say."""
    if not w.attribute("antialias") or w.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
        return None
    plain = w.again()
    old, new = w("Shape", w.input(0)), w("Shape", plain)
    if axes := w.attribute("axes"):
        old, new = w("Gather", old, w.constant(axes)), w("Gather", new, w.constant(axes))
    kept = w("Equal", old, new)
    is_missed = w("And", _any(w, w("And", kept, w("Less", w.constant(1), old))), _any(w, w("Not", kept)))
    cause = "ONNX Runtime does not antialias an axis that keeps its size; resize with scales or exact sizes"
    return w("Reshape", plain, w.unless(is_missed, cause, w("Shape", plain)))


def _cropped(w: Writer) -> str:
    x, plain = w.input(0), w.again()
    shape, result = w("Shape", x), w("Shape", plain)
    kept, one = w("Equal", shape, result), w.constant(1, np.float32)
    roi = w.reshape(w.cast(w.input(1), np.float32), 2, -1)
    start, end = (_for_all_axes(w, w("Gather", roi, w.constant(side)), shape, side) for side in (0, 1))
    is_cut = w.cast(w("Add", w("Abs", start), w("Abs", w("Sub", end, one))), bool)

    def exact() -> str:
        nudge = w.constant(_NUDGE, np.float32)
        if w.input(3):
            scales = w("Mul", w("Div", w.cast(result, np.float32), w.cast(shape, np.float32)), nudge)
        else:
            scales = _for_all_axes(w, w.input(2), shape, 1)
        scales = w("Where", kept, w("Where", is_cut, nudge, one), scales)

        def step(axis: str, rows: str) -> str:
            zeros, ones = w.constant([0] * 3, np.float32), w.constant([1] * 3, np.float32)
            crop = w("Concat", zeros, w("Gather", start, axis), ones, w("Gather", end, axis), axis=0)
            return _along_rows(w, rows, w("Gather", scales, axis), crop)

        return w("Reshape", w.by_axis(x, shape, step), result)

    is_missed = _any(w, w("And", kept, is_cut))
    return w.choose(w("And", is_missed, w.cast(w("Size", plain), bool)), exact, lambda: w("Identity", plain))


def _along_rows(w: Writer, rows: str, scale: str, crop: str = "") -> str:
    image, scales = _as_image(w, rows), w("Concat", w.constant([1, 1, 2], np.float32), scale, axis=0)
    operands = [scales] if w.opset < 11 else [crop or w.constant([], np.float32), scales, ""]

    def resized(antialias: int | None = None) -> str:
        both = w.again(image, *operands, antialias=antialias, axes=None, keep_aspect_ratio_policy=None)
        return w("Gather", both, w.constant(0), axis=2)

    if not w.attribute("antialias"):
        return resized()
    return w.choose(w("Less", scale, w.constant(1, np.float32)), lambda: resized(1), resized)


def _as_image(w: Writer, rows: str) -> str:
    return w.reshape(rows, 1, -1, 1, w("Gather", w("Shape", rows), w.constant([1])))


def _for_all_axes(w: Writer, values: str, shape: str, default: int) -> str:
    if not (axes := w.attribute("axes")):
        return values
    defaults = w("Expand", w.constant(default, np.float32), w("Shape", shape))
    return w("ScatterElements", defaults, w.constant(axes), values)


def _any(w: Writer, values: str) -> str:
    return w.cast(w("ReduceL1", w.cast(values, np.float32), keepdims=0), bool)
