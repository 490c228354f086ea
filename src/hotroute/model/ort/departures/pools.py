"""ONNX Runtime works out a pool's `SAME` padding as if its window had no dilation."""

import numpy as np
import onnx

from hotroute.core.errors import Error
from hotroute.model.ort.departures.writer import Writer


def may_be_dilated(node: onnx.NodeProto) -> bool:
    """Whether `dilated` may put a `Pad` before a node, which can be in a function."""
    given = {attribute.name: attribute for attribute in node.attribute}
    if not node.op_type.endswith("Pool") or "auto_pad" not in given or "dilations" not in given:
        return False
    return given["auto_pad"].s not in (b"NOTSET", b"VALID") and set(given["dilations"].ints) != {1}


def dilated(w: Writer, other: str = "") -> str | None:
    """With `other`, it pools that in place of the node's input, and gives no indices."""
    x = other or w.input(0)
    mode, kernel = w.attribute("auto_pad", ""), w.attribute("kernel_shape", [])
    reaches = [(size - 1) * step for size, step in zip(kernel, w.attribute("dilations", []), strict=False)]
    if not mode.startswith("SAME") or all(reach < size for reach, size in zip(reaches, kernel, strict=False)):
        return None

    def front(padding: int) -> int:
        return (max(padding, 0) + int(mode == "SAME_LOWER")) // 2

    strides = w.attribute("strides", [1] * len(kernel))
    before, after = [front(reach) for reach in reaches], [reach - front(reach) for reach in reaches]
    if set(strides) == {1} and all(max(a, b) < size for a, b, size in zip(before, after, kernel, strict=False)):
        result = w.again(x, auto_pad=None, ceil_mode=None, pads=before + after)  # It takes no wider padding.
        w.nodes[-1].output.extend([] if other else w.node.output[1:])
        return result
    if any(map(w.scope.readers, w.node.output[1:])):
        raise Error("ONNX Runtime misplaces its dilated windows, and its indices cannot be corrected; give it pads")
    dtype, pads = w.dtype(), [0, 0, *before, 0, 0, *after]

    def pooled(values: str, fill: float) -> str:
        """Pads as much as any size needs, and cuts from the front what this one does not."""
        if w.opset < 11:
            values = w("Pad", values, pads=pads, value=fill)
        else:
            values = w("Pad", values, w.constant(pads), w.constant(fill, dtype))
        for axis, (reach, stride) in enumerate(zip(reaches, strides, strict=False), 2):
            if stride > 1:
                spare = w.constant([front(reach) - front(reach - (size - 1) % stride) for size in range(stride)])
                rest = w("Mod", w("Gather", w("Shape", x), w.constant([axis])), w.constant(stride))
                values = w("Slice", values, w("Gather", spare, rest), w.constant([2**63 - 1]), w.constant([axis]))
        return w.again(values, auto_pad=None, ceil_mode=None, pads=None)

    if w.node.op_type == "MaxPool":
        return pooled(x, np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf)
    if w.node.op_type == "LpPool" or w.attribute("count_include_pad"):
        return pooled(x, 0)
    return w("Div", pooled(x, 0), pooled(w("Expand", w.constant(1, dtype), w("Shape", x)), 0))
