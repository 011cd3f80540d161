"""Whatever the code inside a block does, it gets what it would get outside."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import attnfast
from tests.fused.common import assert_as_eager, in_a_thread, infer, infer_strictly, train
from tests.spellings import PLACES, STEPS, Decoder, decoder_spellings

pytestmark = [
    pytest.mark.usefixtures("small_problems_count"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class HalvedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.div_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def without_gradients(function, x):
    with torch.no_grad():
        return function(x)


def edit_the_last(decoder, x):
    last, decoder.last = getattr(decoder, "last", None), x
    if last is not None and not last.requires_grad:
        last.mul_(0.9)


def mark(decoder, x):
    x.mark = 2
    return x * x.mark / 2


def assign_data(decoder, x):
    decoder.last = torch.empty(0, dtype=x.dtype)
    decoder.last.data = x.detach()
    return x + decoder.last / 2


def edit_weights(decoder, x):
    for parameter in decoder.attention.parameters():
        parameter.data.mul_(0.9)


def scripted(x):
    if not hasattr(torch.jit, "CompilationUnit"):
        return x.sin()
    return torch.jit.CompilationUnit("def f(x):\n  return x.sin()\n").f(x)


def pickled(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).detach()


def nested(decoder, x):
    with attnfast.fused(decoder.attention):
        return x * 1


# Each takes the decoder and a tensor, and gives what is used in its place or None.
MISCHIEF = {
    "edits it": lambda _, x: x.mul_(0.9),
    "edits a view": lambda _, x: x[0].neg_() is None or None,
    "edits a reshaped view": lambda _, x: x.unsqueeze(0).add_(1) is None or None,
    "edits a row": lambda _, x: x.__setitem__(-1, 0.5),
    "edits its data": lambda _, x: x.data.mul_(0.9) is None or None,
    "edits it in numpy": lambda _, x: x.detach().numpy().__imul__(0.9) is None or None,
    "edits the last one": edit_the_last,
    "sets an attribute": mark,
    "assigns it as data": assign_data,
    "asks its type": lambda _, x: x if type(x) is torch.Tensor else -x,
    "narrows it": lambda _, x: x.narrow(-1, 0, x.shape[-1]),
    "uses new": lambda _, x: x * x.new(x.shape[-1:]).fill_(0.8),
    "multiplies by a sparse one": lambda _, x: (
        torch.eye(len(x), dtype=x.dtype).to_sparse() @ x.flatten(1)
    ).view(x.shape),
    "checkpoints reentrantly": lambda _, x: checkpoint(torch.sin, x, use_reentrant=True),
    "keeps the last": lambda decoder, x: setattr(decoder, "kept", [x]),
    "edits the weights": edit_weights,
    "adds to it": lambda decoder, x: x.add_(decoder.first[0, 0] * 0),
    "keeps it": lambda decoder, x: decoder.kept.append(x),
    "keeps a view": lambda decoder, x: decoder.kept.append(x.transpose(0, -1)),
    "keeps a pickle": lambda decoder, x: decoder.kept.append(pickled(x)),
    "prints it": lambda _, x: None if repr(x).startswith("tensor(") else 1 / 0,
    "reads it": lambda _, x: x * x.max().item(),
    "makes a tensor of it": lambda _, x: torch.as_tensor(x, dtype=torch.float64).to(x.dtype),
    "makes one like it": lambda _, x: x + x.new_ones(()),
    "detaches it": lambda _, x: x.detach(),
    "doubles it": lambda _, x: x + x,
    "squares it": lambda _, x: x * x,
    "drops out": lambda _, x: x * functional.dropout(torch.ones(x.shape)).to(x.dtype),
    "hooks it": lambda _, x: (x.requires_grad and x.register_hook(lambda g: -g) and None) or None,
    "reverses its gradient": lambda _, x: Reversed.apply(x) * 1,
    "saves it in a function": lambda _, x: Squared.apply(x),
    "edits it in a function": lambda _, x: HalvedInPlace.apply(x),
    "scripts": lambda _, x: scripted(x),
    "checkpoints": lambda _, x: checkpoint(torch.sin, x, use_reentrant=False),
    "changes the grad mode": lambda _, x: x + without_gradients(torch.tanh, x),
    "uses a thread": lambda _, x: in_a_thread(torch.tanh, x),
    "uses vmap": lambda _, x: torch.func.vmap(torch.sin)(x),
    "nests a block": nested,
}


def interfering(name, place):
    mischief = MISCHIEF[name]

    def interfere(decoder, where, x):
        result = mischief(decoder, x) if where == place else None
        return x if result is None else result

    return interfere


def between(name, steps):
    def interfere(decoder, step, x):
        result = MISCHIEF[name](decoder, x) if step in steps else None
        return x if result is None else result

    return interfere


def check(model, run):
    """The report, or None if the eager code fails too."""
    try:
        run(copy.deepcopy(model))
    except RuntimeError:
        return None
    return assert_as_eager(model, run)


def runs_for(name):
    # Eager's own gradients are wrong after an edit that autograd does not see.
    unseen = name in ("edits its data", "edits it in numpy", "edits the weights")
    return [infer, infer_strictly] + [train] * (not unseen)


@pytest.mark.slow
@pytest.mark.parametrize("name", MISCHIEF)
def test_each_mischief_inside_a_step(name):
    turn, checked = list(MISCHIEF).index(name), 0
    for at, run in enumerate(runs_for(name)[1:]):
        for place in np.roll(PLACES, turn + 4 * at):
            model = Decoder()
            model.interfere = interfering(name, str(place))
            if check(model, run) is not None:
                checked += 1
                break
    assert checked == len(runs_for(name)) - 1


@settings(max_examples=4, phases=[Phase.generate])  # each takes captures, so none is shrunk
@given(decoder_spellings, st.sampled_from(list(MISCHIEF)), st.sampled_from(PLACES), st.data())
def test_any_mischief_inside_any_step(spelling, name, place, data):
    model = Decoder(spelling)
    model.interfere = interfering(name, place)
    assume(check(model, data.draw(st.sampled_from(runs_for(name)))) is not None)


@settings(max_examples=60)
@given(
    name=st.sampled_from(list(MISCHIEF)), steps=st.sets(st.integers(0, STEPS - 1)), data=st.data()
)
def test_any_mischief_between_steps(name, steps, data):
    model = Decoder()
    model.between = between(name, steps)
    report = check(model, data.draw(st.sampled_from(runs_for(name))))
    assume(report is not None)
    assert "tanh scores" in report
