"""The compile backend over generated ways of writing additive scores."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations.compiling import Compiled, results
from tests.integrations.models import assert_same
from tests.spellings import JOIN, JOIN_ONE_QUERY, PARTS, SCORE, Attention, mixtures

spellings = mixtures(
    **{part: PARTS[part][:1] for part in ("projection", "again", "then", "total", "cell")},
    join=[x for x in JOIN if x not in JOIN_ONE_QUERY],
    # These two convolutions need a decoder's layout.
    term=[x for x in PARTS["term"] if x != "location"],
    score=[x for x in SCORE if x != "convolution"],
)
widths = st.sampled_from([2, 3, 4, 17])
any_sizes = st.fixed_dictionaries({x: st.integers(1 if x in "ab" else 2, 4) for x in "abnm"})


def check(compiled, attention, sizes):
    """Asserts eager mode's scores, and its gradients of the inputs and the parameters."""
    of_query, of_key, _ = ([sizes[x] for x in dims] for dims in attention.spelling.layout.split())
    width, parameters = len(attention.v), attention.state_dict(keep_vars=True)
    inputs = torch.randn(*of_query, width), torch.randn(*of_key, width), torch.randn(of_key)

    def results_of(scores):
        def run(query, keys, history, *copies):
            attention.load_state_dict(dict(zip(parameters, copies, strict=True)), assign=True)
            return scores(query, keys, history)

        return results(run, [*inputs, *parameters.values()])

    assert_same(results_of(compiled), results_of(attention.scores))
    assert compiled.fused == 1, compiled.messages


def assert_never_built(compiled, spelling):
    """No tensor as large as the activation is left, but for in-place steps that Inductor drops."""
    if "in place" in f"{spelling.term} {spelling.activation}":
        return
    names = [str(node.target) for node in compiled.graphs[0].graph.nodes]
    shape_only = spelling.score in ("keepdim", "flat mv") or "bmm" in spelling.score
    assert shape_only or not any("tanh" in name or "relu" in name for name in names)


@settings(max_examples=50)
@given(spellings, widths, any_sizes)
def test_every_spelling_is_fused_and_right(cpu, spelling, width, sizes):
    attention = Attention(spelling, width)
    cpu.calls.clear()
    check(compiled := Compiled(attention.scores, fullgraph=True, dynamic=False), attention, sizes)
    assert [kernel for kernel, _, _ in cpu.calls] == ["scores", "scores_backward"]
    assert len(compiled.messages) == 1
    assert_never_built(compiled, spelling)


@settings(max_examples=4)
@given(spellings, widths)
def test_every_spelling_is_fused_for_dynamic_sizes(cpu, spelling, width):
    attention = Attention(spelling, width)
    compiled = Compiled(attention.scores, fullgraph=True, dynamic=True)
    for first in (5, 11):
        check(compiled, attention, {dim: first + at for at, dim in enumerate("banm")})
    assert len(compiled.graphs) == 1
