"""The types that have no reference numbers, worked out one element at a time.

Plane vectors are Python's complex numbers here. Nothing is shared with the implementation.
"""

import cmath
import itertools
import math

import numpy as np


def table(function, *lengths):
    cells = itertools.product(*map(range, lengths))
    return np.reshape([function(*cell) for cell in cells], lengths)


def numbers(x):
    half = x.shape[1] // 2
    return table(lambda i, j: cmath.rect(x[i, j], x[i, half + j]), len(x), half)


def vectors(z):
    return np.hstack([np.abs(z), np.angle(z)])


def points(z):
    return np.array([[each.real, each.imag] for each in np.ravel(z)])


def convolution(image, filters, biases, convolutionPadding=2):
    (_, m, n), (f, _, p, q), margin = image.shape, filters.shape, convolutionPadding

    def cell(k, i, j):
        return biases[k, 0] + sum(
            weight * image[c, i + a - margin, j + b - margin]
            for (c, a, b), weight in np.ndenumerate(filters[k])
            if 0 <= i + a - margin < m and 0 <= j + b - margin < n
        )

    return table(cell, f, m + 2 * margin - p + 1, n + 2 * margin - q + 1)


def max_pool(x, poolSize=2):
    (c, m, n), s = x.shape, poolSize
    return table(lambda k, i, j: x[k, i * s :, j * s :][:s, :s].max(), c, m // s, n // s)


def cosine_scaling(x, d):
    def cell(i, j):
        return x[i, j] * (1 - x[:, j] @ d[:, j] / math.hypot(*x[:, j]) / math.hypot(*d[:, j]))

    return table(cell, *x.shape)


def gravitation(a, distances, power, g):
    def cell(*here):
        others = ((at, mass) for at, mass in np.ndenumerate(a) if at != here and distances[at])
        return sum(g * a[here] * mass / distances[at] ** power.item() for at, mass in others)

    return table(cell, *a.shape)


def weighted(u, v, w):
    z = numbers(u) + numbers(v)
    return table(lambda i, j: w[i, j] * z[i, j], *z.shape)


def scaled(u, w):
    return table(lambda i, j: u[i, j] * (w[i, j] if 2 * j < u.shape[1] else 1), *u.shape)


def complex_product(u, v, w):
    def cell(i, j):
        return u[i, j] * v[i, j] * w[i, j] if 2 * j < u.shape[1] else u[i, j] + v[i, j]

    return table(cell, *u.shape)


def composition(u, w):
    z = numbers(u)

    def cell(i, j):
        return sum(w[i, k] * z[i, k] for k in range(10 * j, 10 * j + 10))

    return vectors(table(cell, len(z), z.shape[1] // 10))


def decomposition(u, v, w, least=0):
    z, given, rows = numbers(u), numbers(v), []
    size = given.shape[1] // z.shape[1]
    for i in range(len(z)):
        pairs = []
        for j in range(z.shape[1]):
            group = range(size * j, size * (j + 1))
            weight = math.copysign(max(abs(w[i, j]), least), w[i, j])
            turning = (z[i, j] + given[i, group[0]]) / (weight + 1e-9)
            pairs += [u[i].reshape(2, -1)[:, j], *(v[i].reshape(2, -1)[:, k] for k in group)]
            for k in group[1:]:
                pairs.append(cmath.polar(turning - given[i, k]))
                turning = -turning
        rows.append(np.transpose(pairs).ravel())
    return np.array(rows)


def constituents(u, v, w, terms):
    def term(i, j, k):
        return w[k, j] * (v[k, j] - u[i, k] if w[k, j] > 0 else u[i, k] - v[k, j])

    return vectors(table(term, len(u), v.shape[1], terms).sum(axis=-1))


def upper_constituents(u, v, w):
    return constituents(numbers(u), numbers(v), w, len(v) // 2)


def tile(x, i, j):
    return np.hsplit(np.vsplit(x, 8)[i], 8)[j]


def vector_tile(x, i, j):
    return np.hstack([tile(half, i, j) for half in np.hsplit(x, 2)])


def by_tiles(function, u, v, *weights):
    def one(i, j):
        cut = [vector_tile(u, i, j), vector_tile(v, i, j), *(tile(w, i, j) for w in weights)]
        return function(*cut)

    return [[one(i, j) for j in range(8)] for i in range(8)]


def joined_vectors(tiles):
    sides = (np.block([[np.hsplit(t, 2)[side] for t in row] for row in tiles]) for side in (0, 1))
    return np.hstack(list(sides))


def glyph(u, v, w):
    sections = np.zeros((8, 8), complex)
    for (i, j), z in np.ndenumerate(weighted(u, v, w)):
        sections[min(i // 64, 7), min(j // 48, 7)] += z
    return points(sections)


def labelled(xy, labels, wanted):
    pairs = zip(xy, labels.flat, strict=True)
    return sum(complex(*point) for point, label in pairs if label == wanted)


def total(u, v, w):
    return points(weighted(u, v, w).sum())


def positive(*shape):
    return np.random.default_rng(0).uniform(0.5, 2, shape)


LABELS = np.array([[0.0, 1, 1], [2, 0, 1]])
TINY_WEIGHTS = np.array([[0.004, -0.003], [0.7, -0.6]])
V = "ElementwiseVector"

# A type, its reference, its inputs (a tuple is the shape of a random one), and any settings.
CASES = [
    ("DeepConvolution", convolution, [(2, 3, 4), (3, 2, 2, 3), (3, 1)]),
    ("DeepConvolution", convolution, [(2, 4, 4), (1, 2, 3, 2), (1, 1)], {"convolutionPadding": 0}),
    ("DeepMaxPool", max_pool, [(2, 4, 6)]),
    ("DeepMaxPool", max_pool, [(2, 3, 6)], {"poolSize": 3}),
    (
        "DeepBatchNormalization",
        lambda x: [(c - c.mean()) / (c.var() + 1e-6) ** 0.5 for c in x],
        [(2, 3, 4)],
    ),
    (
        "DeepScaleAndShift",
        lambda x, p, q: table(lambda c, i, j: x[c, i, j] * p[i, c] + q[i, c], *x.shape),
        [(2, 3, 4), (3, 2), (3, 2)],
    ),
    (
        "DeepLeakyReLU",
        lambda x, leakySlope: np.maximum(x, leakySlope * x),
        [(2, 3, 4)],
        {"leakySlope": 0.2},
    ),
    (
        "DeepConcatenate",
        lambda x: [np.hstack(p) for p in itertools.permutations(x, 2)],
        [(3, 2, 4)],
    ),
    ("DeepPairwiseAttention", lambda x, w: [w @ each.T for each in x], [(3, 2, 4), (1, 4)]),
    (
        "DeepMatrixElementwiseMultiplySum",
        lambda x, w: sum(np.diag(w[k, 0]) @ x[k] for k in range(3)),
        [(3, 2, 4), (3, 1, 2)],
    ),
    ("MatrixMultiplyAndSum", lambda a, b: [[(a @ each).sum() for each in b]], [(2, 3), (4, 3, 5)]),
    ("CosineScaling", cosine_scaling, [(3, 4), (3, 4)]),
    (
        "GraphAttention",
        lambda x, a, w: table(lambda i, j: a[i, j] * (w[0] @ [*x[i], *x[j]]), 3, 3),
        [(3, 2), (3, 3), (1, 4)],
    ),
    ("GravitationalInfluence", gravitation, [(2, 3), positive(3, 3), (1, 1), 0.7]),
    ("GravitationalInfluenceOnWeights", gravitation, [(2, 3), positive(2, 3), (1, 1), 2]),
    ("HadamardScaledProduct", lambda a, b: a * b / max([*a.flat, *b.flat]), [(2, 3), (2, 3)]),
    (
        "HadamardScaledProduct",
        lambda a, b: a * b / max([*a.flat, *b.flat]),
        [-positive(2, 3), -2 * positive(2, 3)],
    ),
    ("ElementwiseInversion", lambda x: np.ones((2, 3)) - x, [(2, 3)]),
    ("SelectiveMemory", lambda x, *_: x**2, [(2, 3), (2, 3), (1, 2)]),
    (f"{V}Scaling", scaled, [(2, 6), (2, 6)]),
    (f"{V}Averaging", lambda u, v: np.mean([u, v], axis=0), [(2, 6), (2, 6)]),
    (
        f"{V}WeightedAdd",
        lambda u, v, w: scaled(vectors(numbers(u) + numbers(v)), w),
        [(2, 6), (2, 6), (3, 3)],
    ),
    (f"{V}PolarFft", complex_product, [(2, 6), (2, 6), (2, 3)]),
    (f"{V}DotProduct", lambda p, v: (p * points(numbers(v))) @ [[1], [1]], [(3, 2), (3, 2)]),
    (f"{V}Composition", composition, [(2, 40), (2, 20)]),
    (f"{V}Decomposition", decomposition, [(2, 4), (2, 20), (2, 3)]),
    (f"{V}MiniDecomposition", decomposition, [(2, 4), (2, 12), (2, 2)]),
    (
        f"{V}DecompositionOperation2",
        lambda *x: decomposition(*x, least=0.01),
        [(2, 4), (2, 20), TINY_WEIGHTS],
    ),
    (
        f"{V}ConstituentMultiply",
        lambda u, v, w: constituents(numbers(u), numbers(v), w, 3),
        [(2, 6), (3, 4), (3, 2)],
    ),
    (f"{V}ConstituentMultiply", upper_constituents, [(2, 6), (6, 4), (6, 4)]),
    (f"{V}ConstituentMonoMultiply", upper_constituents, [(2, 6), (6, 4), (3, 2)]),
    (f"{V}ConstituentMultiplyOperation2", upper_constituents, [(2, 10), (5, 8), (5, 4)]),
    (f"{V}ConstituentMultiplyOperation2", upper_constituents, [(1, 4), (1, 4), (2, 2)]),
    (
        "VectorProjection",
        lambda u, v, w: constituents(np.tile(numbers(u), 4), numbers(v), w.T, 4),
        [(1, 2), (4, 4), (2, 4)],
    ),
    (f"{V}CartesianSummation", total, [(2, 6), (2, 6), (2, 3)]),
    (f"{V}CartesianSummationOperation2", total, [(2, 6), (2, 6), (2, 6)]),
    (
        f"{V}CartesianRowSummation",
        lambda *x: points(weighted(*x).sum(axis=1)),
        [(3, 4), (3, 4), (3, 2)],
    ),
    (f"{V}CartesianGlyph", glyph, [(520, 4), (520, 4), (520, 2)]),
    (f"{V}CartesianGlyph", glyph, [(2, 800), (2, 800), (2, 400)]),
    (f"{V}CartesianTargetedSum", lambda *x: points(labelled(*x)), [(6, 2), LABELS, 1]),
    (f"{V}CartesianRotationAndSum", lambda *x: points(-1j * labelled(*x, 0)), [(6, 2), LABELS]),
    (
        f"{V}CartesianTiledSummation",
        lambda *x: np.block(by_tiles(total, *x)),
        [(16, 32), (16, 32), (16, 24)],
    ),
    (
        f"{V}ConstituentTiledMultiply",
        lambda *x: joined_vectors(by_tiles(upper_constituents, *x)),
        [(16, 32), (32, 32), (16, 16)],
    ),
    (
        "NewTiledGpuMatrixMultiply",
        lambda *x: joined_vectors(by_tiles(np.dot, *x)),
        [(16, 32), (32, 48)],
    ),
]
