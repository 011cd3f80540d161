"""Addressing and arithmetic that several kernels share."""

import triton
import triton.language as tl

from attnfast.triton_kernels.primitives import as_mask, dot, reciprocal

INFINITY = tl.constexpr(float("inf"))
# As in attnfast/decoding/beams.py.
SLOTS_IN_A_NUMBER, NO_TOKEN = tl.constexpr(1 << 16), tl.constexpr(-1)

# tanh(q + k) may come from exp(2q) and exp(2k) while the largest |q| or |k| is in range.
# The absolute error of 1e-7 is too much if all of them are below the floor.
FACTORED_FLOOR = tl.constexpr(0.125)
# That error adds up over the units of a sum, whatever its terms are. So a sum is computed again,
# directly, if it comes out below this share of the norm of its coefficients: the score vector for a
# score, and the scores' gradients for the score vector's.
SMALLEST_SCORE = tl.constexpr(1 / 32)
SMALLEST_GRADIENT = tl.constexpr(1 / 64)
# One denominator reaches exp(4 * 20) = 6e34, and so does the product of a pair, exp(8 * 10).
FACTORED_LIMIT = tl.constexpr(20.0)
PAIRED_LIMIT = tl.constexpr(10.0)
# In a pair, the score vector multiplies one denominator of up to 2e17.
VECTOR_LIMIT = tl.constexpr(1e18)


@triton.jit
def present(pointer: tl.tensor) -> tl.tensor:
    """An absent tensor is a null pointer. Unlike None, that needs no kernel of its own."""
    return pointer.to(tl.int64) != 0


@triton.jit
def narrowed(allowed: tl.tensor, mask: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """What a mask, if there is one, also allows.

    It does not branch. Triton 3.8 copies a branch that gives a mask for each layout in which the
    mask is used, and about one such compilation in a hundred fails, by chance.
    """
    return allowed & tl.load(mask + offsets, allowed & as_mask(present(mask)), True)


@triton.jit
def place(inner: tl.tensor, middle: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's 64-bit indices, outermost first. Only a grid's first axis passes 65,535."""
    program = tl.program_id(0)
    rest = program // inner
    return (rest // middle).to(tl.int64), (rest % middle).to(tl.int64), program % inner


@triton.jit
def place_tile(
    inner: tl.tensor, query_tiles: tl.tensor, first_tile: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `place`, in a launch that starts at this one of all the batch's tiles of queries."""
    program = tl.program_id(0)
    tile = first_tile + (program // inner).to(tl.int64)
    return tile // query_tiles, tile % query_tiles, program % inner


@triton.jit
def aligned(multiple: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The same number, in a form from which the compiler sees that it may use wide loads."""
    return multiple // ALIGN * ALIGN


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x|, and infinity for NaN, which a maximum would lose."""
    return tl.where(x == x, tl.abs(x), INFINITY)


@triton.jit
def finite_shift(peak: tl.tensor) -> tl.tensor:
    """What to subtract before exp, in a row that may have had no finite score so far."""
    return tl.where(peak == -INFINITY, 0.0, peak)


@triton.jit
def without_nan(scores: tl.tensor) -> tl.tensor:
    """NaN stays out of a peak, and spoils its row through the total."""
    return tl.where(scores == scores, scores, -INFINITY)


@triton.jit
def as_float64(bits: tl.tensor) -> tl.tensor:
    """Triton would round an argument that is a float to float32, so it comes as its bits."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def exp_twice(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 2.8853900817779268)


@triton.jit
def activate(x: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "tanh":
        # Near 0 the exponential form cancels, and the Taylor series takes over.
        square = x * x
        series = ((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3
        far = 1.0 - 2.0 * reciprocal(exp_twice(x) + 1.0)
        result = tl.where(square < 0.1, x * square * series + x, far)
    elif ACTIVATION == "relu":
        result = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    else:
        tl.static_assert(ACTIVATION == "leaky_relu", "no kernel has this activation")
        # Choosing between x and x * slope would keep both in registers, and spill.
        result = x * tl.where(x > 0, 1.0, slope)
    return result


@triton.jit
def chain_rule(
    gradient: tl.tensor, x: tl.tensor, y: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """The gradient of x, from that of y = activate(x)."""
    if ACTIVATION == "tanh":
        result = gradient * (1.0 - y * y)
    elif ACTIVATION == "relu":
        result = tl.where(x <= 0, 0.0, gradient)
    else:
        tl.static_assert(ACTIVATION == "leaky_relu", "no kernel has this activation")
        result = tl.where(x > 0, gradient, gradient * slope)
    return result


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b, summed in float32."""
    if a.shape[0] >= 16:
        result = dot(a.to(b.dtype), b)
    else:
        # From 16 rows on, the compiler would make this a dot, at a precision of its choice.
        result = tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    return result
