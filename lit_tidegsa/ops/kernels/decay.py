# mypy: allow-untyped-defs
"""Products between the tokens of a chunk, through the decay that lies between them.

Token i sees token j < i through D_ij = exp(g_{j+1} + … + g_i), one factor a channel. A matrix product needs D_ij split
into a factor of i and a factor of j, and a split at the chunk's start overflows. So the chunk is halved again and
again. Each pair is parted at exactly one level, by the middle of the block that holds both, and is split there:

    D_ij = F_i F_j        F = exp(the sum of g between the token and the middle of its block)

No exponent is positive, so any g ≤ 0 is safe, and none holds a token later than i. The sums are taken as products
with a matrix of ones, a span. Unlike differences of a running sum, they lose nothing after a very fast decay, and the
span's transpose gives the gradient of g with no terms that must cancel.
"""

import triton
import triton.language as tl

from lit_tidegsa.ops.kernels.tiles import dot, load_address, operand, wide_dot

LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-200.0)
"""2 to this power is zero in fp32. It stands for anything lower, since a span's zeros times −inf would be NaN."""


@triton.jit
def load_decay(log_decay, place, start, plan: tl.constexpr):
    """g in base 2."""
    g = load_address(log_decay, place, start, plan) * LOG2_E
    return tl.where(g < FLOOR, FLOOR, g)


@triton.jit
def positions(plan: tl.constexpr):
    return tl.arange(0, plan.chunk)[:, None], tl.arange(0, plan.chunk)[None, :]


@triton.jit
def decayed(span, g, plan: tl.constexpr):
    """For each row of a span, [C, C], the decay over the tokens that it marks."""
    if plan.precision == "bf16":
        # fp16 has three more bits than bf16, and g needs no range.
        sums = tl.dot(tl.where(span, 1.0, 0.0).to(tl.float16), g.to(tl.float16))
    else:
        sums = wide_dot(tl.where(span, 1.0, 0.0), g, None, plan)
    return tl.exp2(sums)


@triton.jit
def decayed_backward(transposed_span, d_sums, d_g, plan: tl.constexpr):
    return dot(tl.where(transposed_span, 1.0, 0.0), d_sums, d_g, plan)


@triton.jit
def is_later(token, level):
    """It is in the second half of its block of 2 << level tokens."""
    return (token >> level) & 1 == 1


@triton.jit
def parted(i, j, level):
    """They are in different halves of one such block."""
    return (i >> level) ^ 1 == j >> level


@triton.jit
def to_middle(token, other, level):
    """The span from each token to the middle of its block."""
    middle = ((token >> level) | 1) << level
    first = tl.minimum(token + 1, middle)
    return (other - first).to(tl.uint32) < tl.abs(token + 1 - middle).to(tl.uint32)


@triton.jit
def score(x, a, g, total, plan: tl.constexpr):
    """Adds Σ_channels x_i D_ij a_j to `total`, [C, C], below its diagonal."""
    i, j = positions(plan)
    for level in range(plan.levels):
        # At one level a token is either a reader or read, so one matrix serves as both operands.
        z = operand(tl.where(is_later(i, level), x, a) * decayed(to_middle(i, j, level), g, plan), plan)
        total += tl.where(parted(i, j, level) & is_later(i, level), dot(z, tl.trans(z), None, plan), 0.0)
    return total


@triton.jit
def gather(weights, a, g, total, plan: tl.constexpr):
    """Adds Σ_{j<i} weights_ij D_ij a_j to `total`, [C, channels]."""
    i, j = positions(plan)
    for level in range(plan.levels):
        factor = decayed(to_middle(i, j, level), g, plan)
        total += factor * dot(_keep(parted(i, j, level) & is_later(i, level), weights), a * factor, None, plan)
    return total


@triton.jit
def mirrored(d_scores, plan: tl.constexpr):
    """The part below the diagonal plus its transpose, as `score_backward` takes it."""
    i, j = positions(plan)
    d_scores = operand(d_scores, plan)
    return tl.where(i > j, d_scores, tl.trans(d_scores))


@triton.jit
def score_backward(d_scores, x, a, g, d_x, d_a, d_g, plan: tl.constexpr):
    """Adds to the three gradients those that come through `score`."""
    i, j = positions(plan)
    for level in range(plan.levels):
        later, factor = is_later(i, level), decayed(to_middle(i, j, level), g, plan)
        either = tl.where(later, x, a)
        d_either = factor * dot(_keep(parted(i, j, level), d_scores), either * factor, None, plan)
        d_x += tl.where(later, d_either, 0.0)
        d_a += tl.where(later, 0.0, d_either)
        d_g = decayed_backward(to_middle(j, i, level), either * d_either, d_g, plan)
    return d_x, d_a, d_g


@triton.jit
def _keep(mask, x):
    return tl.where(mask, x, tl.zeros(x.shape, x.dtype))
