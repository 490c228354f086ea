"""A group is the work of one kernel: an anchor, with expressions for what it loads and stores.

Groups hold no names and no weights, so the layers of a model that do the same work compare equal and are
compiled and timed once.
"""

from dataclasses import dataclass, field

from hotroute.compiler.ir.nodes import Precision
from hotroute.compiler.ir.routines.routine import Routine
from hotroute.compiler.ir.scalar import Conditions, Expr, Position, Reduced, Rewriter, Tile, conditions, walk
from hotroute.core.sizes import Shape, Size, Symbol, largest, product, symbols_in, typical
from hotroute.core.tensors import FLOAT32, INT32, INT64, DType
from hotroute.plugins.recipe import Recipe


@dataclass(frozen=True)
class Operand:
    dtype: DType
    size: Size
    constant: bool = False

    @property
    def nbytes(self) -> int:
        """At the largest shapes."""
        return largest(self.size) * self.dtype.itemsize


@dataclass(frozen=True)
class Sparse(Operand):
    """A 16-bit weight matrix with at most two nonzeros in each aligned run of four."""


@dataclass(frozen=True)
class Lengths(Operand):
    """The values of these symbols. The host writes them before a run, so that a launch need not be given them."""

    symbols: tuple[Size, ...] = ()


@dataclass(frozen=True)
class Store:
    operand: int
    offset: Size
    value: Expr
    when: Conditions = ()
    """Nothing is written where this fails."""

    @property
    def indices(self) -> tuple[Expr, ...]:
        """The data that decides where it writes."""
        return tuple(child for size in (self.offset, *self.when) for child in Position(INT64, (), size).children)

    def rewritten(self, rewriter: Rewriter) -> "Store":
        when = conditions(map(rewriter.size, self.when))
        return Store(self.operand, rewriter.size(self.offset), rewriter(self.value), when)


@dataclass(frozen=True)
class Group:
    operands: tuple[Operand, ...]
    stores: tuple[Store, ...]

    @property
    def stored(self) -> tuple[Expr, ...]:
        """The values and indices of its stores."""
        return tuple(expr for store in self.stores for expr in (store.value, *store.indices))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.stored

    @property
    def lengths(self) -> list[Symbol]:
        """The sizes that it reads from memory."""
        return list(symbols_in(size for x in self.operands if isinstance(x, Lengths) for size in x.symbols))

    @property
    def written(self) -> tuple[int, ...]:
        """The operands that hold its results."""
        return tuple(store.operand for store in self.stores)

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def flops(self) -> int:
        """Of the multiply-adds in its dots, at the opt shapes."""
        return 0


@dataclass(frozen=True)
class Pointwise(Group):
    """Variable `x` runs over `size`."""

    size: Size


@dataclass(frozen=True)
class Row(Group):
    """Variables `r` and `c` run over `rows` and `columns`. A store that does not mention `c` is one value a row."""

    rows: Size
    columns: Size


@dataclass(frozen=True)
class Window(Group):
    """Variables `a0`, `a1`, ... run over `shape`, and each element reduces a few `taps`, variable `c`."""

    shape: Shape
    taps: int


@dataclass(frozen=True)
class Image:
    """The channels-last tensor under a convolution's windows. `pixel` is its element at `a0`, `a1`, ..."""

    shape: Shape
    pixel: Expr
    kernel: Shape
    out: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    spare: Size = 0
    """Taps that follow each row of a window in K, and are zero."""


@dataclass(frozen=True)
class Packing:
    """The operands of a `Packed` weight with integer codes. `zeros` is None if `zero` serves for every block."""

    bits: int
    block: int
    words: int
    scales: int
    zeros: int | None
    zero: int


@dataclass(frozen=True)
class Contraction(Group):
    """For each `b` in `batch`: tile `acc`[m, n] is the sum over k of `left`[m, k] * `right`[k, n].

    `left` may hold reductions of its own row, over variable `c` for `k`. If `paired`, the stores see the even and
    odd columns as tiles `even` and `odd`, over variable `j` for `n`.
    """

    batch: Size
    m: Size
    n: Size
    k: Size
    left: Expr
    right: Expr
    precision: Precision
    paired: bool = False
    sliding: bool = False
    """`left` reads sliding windows."""
    image: Image | None = field(default=None, repr=False)
    """Set if `left` is no more than those windows, padded with zeros: a window in each row."""
    packing: Packing | None = field(default=None, repr=False)
    """Set if `right` is no more than the expansion of these codes."""
    must_not_overlap: bool = field(default=False, repr=False)
    """K is made of runs, and a weight is not finite. So the zeros after one run must not meet the next one's."""
    inner_depth: Size | None = field(default=None, repr=False)
    """If `left` is made from another matmul, the K of that. It is a reduction over `c` for each `m` and `k`."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.left, self.right, *super().expressions)

    @property
    def statistics(self) -> list[Reduced]:
        """The reductions in `left`, each after those that it needs."""
        return [expr for expr in walk([self.left]) if isinstance(expr, Reduced)]

    @property
    def product(self) -> DType:
        """The type in which the stores see the sums. They may ask for those of int8 exactly."""
        tiles = (expr for expr in walk(store.value for store in self.stores) if isinstance(expr, Tile))
        return INT32 if any(tile.dtype == INT32 for tile in tiles) else FLOAT32

    @property
    def kind(self) -> str:
        return "conv" if self.sliding else "matmul"

    @property
    def flops(self) -> int:
        return 2 * typical(self.batch * self.m * (self.n + (self.inner_depth or 0)) * self.k)


@dataclass(frozen=True)
class Attention(Group):
    """For each `b0`, `b1`, ... in `batch`: tile `acc`[m, e] is softmax(`logits`[m, n]) @ `v`[n, e].

    In the logits, tile `scores` is `q`[m, d] @ `k`[d, n].
    """

    batch: Shape
    m: Size
    n: Size
    d: int
    e: int
    q: Expr
    k: Expr
    v: Expr
    logits: Expr
    precision: Precision
    causal: int | None
    zero_nan: bool
    margins: tuple[Expr, ...] = field(default=(), repr=False)
    """If there are any, how many keys row `m` does not see at the start, and at the end."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.q, self.k, self.v, self.logits, *self.margins, *super().expressions)

    @property
    def flops(self) -> int:
        return (2 if self.causal is None else 1) * typical(product(self.batch) * self.m * self.n) * (self.d + self.e)


@dataclass(frozen=True)
class Custom(Group):
    """A plugin or a routine. Its operands are the recipe's inputs, constants and outputs, and it has no expressions."""

    recipe: Recipe | Routine

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(range(len(self.operands) - len(self.recipe.outputs), len(self.operands)))

    @property
    def kind(self) -> str:
        return self.recipe.kind if isinstance(self.recipe, Routine) else "plugin"
