import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from ops.records import call, ints, real, record


def pairs(*shapes, **options):
    return [call(real(*a), real(*b), **options) for a, b in shapes]


def by_signature(signature):
    shapes = mutually_broadcastable_shapes(signature=signature, max_dims=2, min_side=0, max_side=3)
    return shapes.map(lambda found: call(*(real(*shape) for shape in found.input_shapes)))


@st.composite
def summations(draw):
    sizes = {letter: draw(st.integers(1, 3)) for letter in "ijkL"}
    terms = draw(st.lists(st.text("ijkL", max_size=3), min_size=1, max_size=4))
    output = draw(st.permutations(sorted(set("".join(terms)))))[: draw(st.integers(0, 3))]
    arrow = draw(st.sampled_from(["", "->" + "".join(output)]))
    return call(",".join(terms) + arrow, *(real(*map(sizes.get, term)) for term in terms))


record(
    np.matmul,
    *pairs(((2, 3), (3, 4)), ((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 2)), ((2, 3), (3, 1))),
    *pairs(((2, 2, 3), (3,)), ((3,), (2, 3, 2)), ((4, 2, 3), (4, 3, 2))),
    *pairs(((4, 2, 3), (3, 2)), ((2, 3), (4, 3, 2)), ((4, 2, 3), (1, 3, 2))),
    *pairs(((2, 1, 2, 3), (3, 3, 2)), ((1, 2, 3), (4, 3, 2)), ((1, 9), (9, 8))),
    *pairs(((3, 4), (4, 0)), ((3, 0), (0, 2)), ((0, 2, 3), (3, 2))),
    call(ints(2, 3, high=5), real(3)),
    complex=True,
    varied=by_signature(np.matmul.signature),
    aliases=[np.linalg.matmul],
)
record(
    np.dot,
    *pairs(((2, 3), (3, 4)), ((3,), (3,)), ((), (2,)), ((2, 2, 3), (3,)), ((2, 3), (4, 3, 2))),
    call(2.0, real(3)),
    call([1, 2, 3], real(3)),
    complex=True,
    keeps_dtype=False,
)
record(np.outer, *pairs(((3,), (2,)), ((2, 2), ())), complex=True, aliases=[np.linalg.outer])
record(np.inner, *pairs(((2, 3), (4, 3)), ((3,), (3,)), ((), (2,))), complex=True)
record(np.vdot, *pairs(((2, 3), (3, 2)), ((3,), (3,))), complex=True)
record(
    np.vecdot,
    *pairs(((2, 3), (3,))),
    *pairs(((3, 2), (3, 1)), axis=0),
    complex=True,
    varied=by_signature("(n),(n)->()"),
    aliases=[np.linalg.vecdot],
)
if hasattr(np, "matvec"):
    record(np.matvec, *pairs(((2, 3), (4, 3))), complex=True, varied=by_signature("(m,n),(n)->(m)"))
    record(np.vecmat, *pairs(((4, 2), (2, 3))), complex=True, varied=by_signature("(m),(m,n)->(n)"))
record(
    np.tensordot,
    *pairs(((2, 3, 4), (3, 4, 2))),
    *pairs(((2,), (3, 2)), axes=0),
    *pairs(((2, 3, 4), (4, 5, 2)), axes=([0, -1], [2, 0])),
    *pairs(((2, 3), (2, 1)), axes=(0, 0)),
    complex=True,
    aliases=[np.linalg.tensordot],
)
record(
    np.einsum,
    call("ij,jk->ik", real(2, 3), real(3, 4)),
    call("bhqd, bhkd -> bhqk", real(2, 1, 3, 2), real(2, 2, 3, 2), optimize=True),
    call("iji->j", real(2, 3, 2)),
    call("iii", real(2, 2, 2)),
    call("jA", real(2, 3)),
    call("i,i", real(2), real(1)),
    call("bi,bi->b", real(2, 3), real(2, 3)),
    call("...ij,j...->...i", real(2, 1, 2, 3), real(3, 4)),
    call("i...i", real(2, 3, 2)),
    call("i,ij,jk,k", real(2), real(2, 3), real(3, 4), real(4)),
    call(",ij,jk", real(), real(2, 0), real(0, 3)),
    call("i,i->", ints(3, high=4), real(3)),
    call(real(2, 3), [0, 1], real(3, 4), [1, 2], [2, 0]),
    call(real(2, 3), [..., 1], real(3), [1]),
    complex=True,
    varied=summations(),
)
record(
    np.linalg.multi_dot,
    call([real(2, 3), real(3, 4), real(4, 2)]),
    call([real(3), real(3, 1), real(1, 4), real(4)]),
    call([real(2, 3), real(3)]),
    complex=True,
)
record(np.kron, *pairs(((2, 3), (2, 2)), ((2,), (3, 2)), ((2, 2), ())), complex=True)
record(
    np.cross,
    *pairs(((2, 3), (3,))),
    *pairs(((3, 2), (3, 2)), axis=0),
    *pairs(((3, 2), (2, 3)), axisa=0, axisc=0),
    complex=True,
    aliases=[np.linalg.cross],
)
record(np.trace, call(real(3, 3)), call(real(2, 3, 4), 1, -1, 1), complex=True)
for function in (np.linalg.trace, np.linalg.diagonal):
    record(function, call(real(2, 3, 4)), call(real(3, 3), offset=-1), complex=True)

LENGTHS = st.integers(1, 6).map(real)
for function in (np.convolve, np.correlate):
    record(
        function,
        *pairs(((5,), (3,))),
        *pairs(((5,), (2,)), ((4,), (5,)), ((2,), (6,)), ((4,), (4,)), mode="same"),
        *pairs(((2,), (5,)), mode="valid"),
        *pairs(((2,), (5,)), mode="full"),
        complex=True,
        varied=st.builds(call, LENGTHS, LENGTHS, st.sampled_from(["full", "same", "valid"])),
    )
record(
    np.polyval,
    *pairs(((4,), (2, 3)), ((1,), (2,)), ((3,), ())),
    call([1, 0, 2], real(3)),
    complex=True,
)
for function in (np.polyadd, np.polysub):
    record(function, *pairs(((4,), (2,)), ((1,), (3,))), complex=True)
record(np.polyder, call(real(4)), call(real(4), 2), complex=True, keeps_dtype=False)
record(np.vander, call(real(3)), call(real(3), 5, True), complex=True, keeps_dtype=False)
