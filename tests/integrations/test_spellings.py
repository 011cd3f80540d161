"""The compile backend over generated ways of writing additive scores."""

import math

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations.compiling import check, results
from tests.integrations.models import assert_same


def unit(shape, dim):
    return (*shape[:dim], 1, *shape[dim:])


def grown(x, dim, size):
    return (*x.shape[:dim], size, *x.shape[dim:])


# Each inserts a dimension. Those of the second kind give it its full size, as cat needs.
INSERT = {
    "unsqueeze": lambda x, dim, size: x.unsqueeze(dim),
    "index": lambda x, dim, size: x[(slice(None),) * dim + (None,)],
    "view": lambda x, dim, size: x.contiguous().view(unit(x.shape, dim)),
    "movedim": lambda x, dim, size: x[None].movedim(0, dim),
}
GROW = {
    "expand": lambda x, dim, size: x.unsqueeze(dim).expand(grown(x, dim, size)),
    "copy": lambda x, dim, size: x.unsqueeze(dim).expand(grown(x, dim, size)).contiguous(),
    "interleave": lambda x, dim, size: x.unsqueeze(dim).repeat_interleave(size, dim),
    "repeat": lambda x, dim, size: x.repeat(size, *[1] * x.dim()).movedim(0, dim),
    "tile": lambda x, dim, size: x.unsqueeze(dim).tile((size, *[1] * (x.dim() - dim))),
}

# Each is given the query and the key, both (..., H), and an (H, 2H) matrix.
JOIN = {
    "plus": lambda q, k, w: q + k,
    "swapped": lambda q, k, w: torch.add(k, q),
    "minus": lambda q, k, w: q - k,
    "alpha": lambda q, k, w: q.add(k, alpha=0.5),
    "scaled": lambda q, k, w: (q + k + 1) / 2,
    "broadcast_tensors": lambda q, k, w: sum(torch.broadcast_tensors(q, k)),
    "projected sum": lambda q, k, w: (q + k) @ w[:, ::2],
}
JOIN_GROWN = {
    "cat": lambda q, k, w: F.linear(torch.cat([q, k], -1), w),
    "cat with a bias": lambda q, k, w: F.linear(torch.cat((k, q), q.dim() - 1), w, w[:, 0]),
    "flat cat": lambda q, k, w: (
        torch.cat([q.flatten(0, -2), k.flatten(0, -2)], 1).mm(w.t()).view(q.shape)
    ),
    "flat sum": lambda q, k, w: (q.flatten(0, -2) + k.reshape(-1, k.size(-1))).view_as(k),
}

ACTIVATE = {
    "torch.tanh": torch.tanh,
    "tanh method": lambda x: x.tanh(),
    "tanh_": lambda x: x.tanh_(),
    "Tanh": torch.nn.Tanh(),
    "relu": F.relu,
    "ReLU in place": torch.nn.ReLU(inplace=True),
    "leaky_relu": F.leaky_relu,
    "LeakyReLU": torch.nn.LeakyReLU(0.2),
    "dropout in eval": lambda x: F.dropout(x.tanh(), 0.5, training=False),
}

REDUCE = {
    "linear": lambda x, v: F.linear(x, v[None]).squeeze(-1),
    "linear with a bias": lambda x, v: F.linear(x, v[None], v[:1])[..., 0],
    "matmul": lambda x, v: x @ v,
    "column": lambda x, v: torch.matmul(x, v.view(-1, 1)),
    "row": lambda x, v: v @ x.mT,
    "flat mv": lambda x, v: x.reshape(-1, x.shape[-1]).mv(v).view(x.shape[:-1]),
    "multiply and sum": lambda x, v: (v * x).sum(-1),
    "keepdim": lambda x, v: torch.sum(x * v.expand_as(x), dim=x.dim() - 1, keepdim=True),
    "mean": lambda x, v: (x * v / math.sqrt(3)).mean(-1),
    "no weight": lambda x, v: x.sum(-1),
    "einsum": lambda x, v: torch.einsum("...h,h->...", x, v),
    "einsum, transposing": lambda x, v: torch.einsum("h,ab...h->ba...", v, x),
    "tensordot": lambda x, v: torch.tensordot(x, v, 1),
    "vecdot": lambda x, v: torch.linalg.vecdot(x, v),
    "bmm": lambda x, v: v.repeat(len(x), 1).unsqueeze(1).bmm(x.flatten(1, -2).transpose(1, 2)),
}

# The query's and the key's dimensions, and those of their sum.
LAYOUTS = ["bn bm bnm", "bn bm bmn", "nb mb nmb", "b bm bm", "b mb mb", "n m nm", "ban bam banm"]
LAYOUTS += ["bn m bnm"]


def one_of(table):
    return st.sampled_from(list(table))


@st.composite
def spellings(draw):
    query_dims, key_dims, dims = draw(st.sampled_from(LAYOUTS)).split()
    join = draw(one_of(JOIN | JOIN_GROWN))
    if join == "projected sum" and len(key_dims) == len(dims):
        join = "plus"  # with one query there is no product to save, and nothing to fuse after it
    inserts = GROW if join in JOIN_GROWN else INSERT | GROW
    return {
        "dims": (query_dims, key_dims, dims),
        "sizes": {dim: draw(st.integers(1 if dim in "ab" else 2, 4)) for dim in dims},
        "width": draw(st.sampled_from([2, 3, 4, 17])),
        "inserts": (draw(one_of(inserts)), draw(one_of(inserts))),
        "join": join,
        "third": draw(st.sampled_from([None, "bias", "like the key", "in place"])),
        "activate": draw(one_of(ACTIVATE)),
        "reduce": draw(one_of(REDUCE)),
    }


def build(dims, sizes, width, inserts, join, third, activate, reduce):
    query_dims, key_dims, dims = dims
    inserts = [(INSERT | GROW)[name] for name in inserts]
    join, activate, reduce = (JOIN | JOIN_GROWN)[join], ACTIVATE[activate], REDUCE[reduce]

    def spread(x, own, insert, other):
        for dim, name in enumerate(dims):
            if name not in own:
                x = insert(x, dim, other[name])
        return x

    def scores(q, k, extra, w, bias, v):
        seen = dict(zip(query_dims + key_dims, q.shape[:-1] + k.shape[:-1], strict=True))
        x = join(spread(q, query_dims, inserts[0], seen), spread(k, key_dims, inserts[1], seen), w)
        if third == "bias":
            x = bias + x
        elif third == "like the key":
            x = x + spread(extra, key_dims, inserts[1], seen)
        elif third == "in place":
            x += bias
        return reduce(activate(x), v)

    def inputs(more=0):
        q, k, extra = (
            torch.randn(*[sizes[dim] + more * (sizes[dim] > 1) for dim in own], width)
            for own in (query_dims, key_dims, key_dims)
        )
        parameters = torch.randn(width, 2 * width) / width**0.5, *torch.randn(2, width)
        return q, k, extra, *map(torch.nn.Parameter, parameters)

    return scores, inputs


def assert_never_built(compiled, spelling):
    """No tensor as large as the activation is left, but for in-place steps that Inductor drops."""
    if "in place" in (spelling["third"], spelling["activate"][-8:]) or "_" in spelling["activate"]:
        return
    names = [str(node.target) for node in compiled.graphs[0].graph.nodes]
    shape_only = spelling["reduce"] in ("keepdim", "flat mv", "bmm")
    assert shape_only or not any("tanh" in name or "relu" in name for name in names)


@settings(max_examples=50)
@given(spellings())
def test_every_spelling_is_fused_and_right(cpu, spelling):
    scores, inputs = build(**spelling)
    cpu.calls.clear()
    compiled = check(scores, inputs(), fullgraph=True, dynamic=False)
    assert compiled.fused == 1, compiled.messages
    assert [kernel for kernel, _, _ in cpu.calls] == ["scores", "scores_backward"]
    assert len(compiled.messages) == 1
    assert_never_built(compiled, spelling)


@settings(max_examples=4)
@given(spellings())
def test_every_spelling_is_fused_for_dynamic_sizes(cpu, spelling):
    spelling["sizes"] = {dim: 5 + index for index, dim in enumerate(spelling["sizes"])}
    scores, inputs = build(**spelling)
    compiled = check(scores, inputs(), fullgraph=True, dynamic=True)
    assert compiled.fused == 1, compiled.messages
    longer = inputs(more=6)
    assert_same(results(compiled, longer), results(scores, longer))
    assert len(compiled.graphs) == 1
