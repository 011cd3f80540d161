"""A GRU or an LSTM over whole sequences, in a Program."""

import itertools

import pytest
import torch
from torch import nn

import attnfast
from attnfast.core import kernels, sequences
from tests.engine.any_size import check_any_size
from tests.engine.common import check_search, kinds, program_of

OPTIONS = ("kind", "int8", "layers", "bidirectional", "batch_first", "bias", "has_state")
QUICK = [
    (nn.GRU, False, 2, True, True, True, False),
    (nn.LSTM, False, 2, False, False, False, True),
    (nn.LSTM, True, 1, True, False, True, True),
]
# Sixteen of the 128 combinations, among which any three options still meet in every way.
ALL = [
    (nn.LSTM if a else nn.GRU, b, 1 + c, d, a ^ b ^ c, b ^ c ^ d, a ^ c ^ d)
    for a, b, c, d in itertools.product([False, True], repeat=4)
]


@pytest.mark.parametrize(
    OPTIONS, [*QUICK, *[pytest.param(*x, marks=pytest.mark.slow) for x in ALL if x not in QUICK]]
)
def test_a_network_runs_on_kernels_at_any_size(
    kind, int8, layers, bidirectional, batch_first, bias, has_state
):
    network = kind(6, 8, layers, bias, batch_first, bidirectional=bidirectional).eval()
    network = attnfast.quantize(network) if int8 else network

    def encode(_, rows, *state):
        states, last = network(rows, (state if kind is nn.LSTM else state[0]) if state else None)
        return [states, *last] if kind is nn.LSTM else [states, last]

    def call(batch, length):
        rows = torch.randn((batch, length, 6) if batch_first else (length, batch, 6))
        shape, parts = (layers * (1 + bidirectional), batch, 8), has_state * (1 + (kind is nn.LSTM))
        return torch.ones(2, 2), rows, *[torch.randn(shape) for _ in range(parts)]

    program = check_any_size(encode, call(3, 5), call(7, 2), call(2, 40), call(1, 4), call(1, 1))
    recurrences = kinds(program.once).count("int8_sequence" if int8 else "sequence")
    assert recurrences == layers * (1 + bidirectional)


@pytest.mark.parametrize(
    ("options", "is_lowered"), [({}, True), ({"proj_size": 3}, False), ({"dtype": float}, False)]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_step_that_encodes_is_captured_once_for_all_lengths(
    captures_at_once, options, is_lowered
):
    network = nn.LSTM(4, 5, batch_first=True, **options).eval()
    table = nn.Embedding(7, network.proj_size or 5, dtype=options.get("dtype"))
    output = nn.Linear(table.embedding_dim, 7, dtype=options.get("dtype"))

    def step(tokens, state):
        state = (state + table(tokens) + network(source)[0].mean(1)[:, None]).tanh()
        return state, state

    for length in (3, 6):
        source = torch.randn(2, length, 4, dtype=options.get("dtype"))
        check_search(step, table.weight[:2].detach(), output)
        assert (
            program_of(step).symbols and ("sequence" in kinds(program_of(step).once)) == is_lowered
        )


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@torch.no_grad()
def test_the_operators_mean_the_same_without_kernels(kind):
    network = kind(6, 8, 2, batch_first=True, bidirectional=True)
    rows, lengths = torch.randn(3, 5, 6), torch.tensor([5, 1, 3])
    expected = sequences.run_network(network, rows, lengths)
    torch.testing.assert_close(sequences.trace_network(network, rows, lengths), expected)
    with attnfast.use_backend("reference"):
        torch.testing.assert_close(sequences.trace_network(network, rows, lengths), expected)


@pytest.mark.parametrize("kernel", ["sequence", "reverse_sequence"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"places": torch.tensor([[0, 1, 2], [3, 4, 6]])}, "places within"),
        ({"places": torch.zeros(3, 2, dtype=torch.int64)}, "fits them"),
        ({"places": torch.zeros(1, 1).long().expand(2**61, 1)}, "too many elements"),
        ({"states": torch.ones(5, 4)}, "states has the wrong shape"),
        ({"cell": torch.ones(2, 4), "new_cell": torch.ones(2, 4)}, "fits them"),
        ({"new_cell": torch.ones(2, 4)}, "fits them"),
        ({"hidden_weight_int8": torch.ones(1, 1, 64, dtype=torch.int8)}, "fits them"),
    ],
)
def test_the_kernel_refuses_what_it_would_misread(kernel, change, message):
    tensors = {"input_gates": torch.ones(6, 12), "places": torch.arange(6).view(2, 3)}
    tensors |= {"hidden": torch.ones(2, 4), "hidden_weight": torch.ones(12, 4)}
    tensors |= {"new_hidden": torch.ones(2, 4), "states": torch.ones(6, 4)}
    assert kernels.are_usable()
    kernels.launch(kernel, tensors)
    with pytest.raises(ValueError, match=message):
        kernels.launch(kernel, tensors | change)


def test_a_network_in_bfloat16_has_kernels():
    network = nn.GRU(6, 8, batch_first=True, bidirectional=True, dtype=torch.bfloat16).eval()
    tokens, state = torch.ones(2, 2), torch.randn(2, 3, 8).bfloat16()
    calls = [(tokens, torch.randn(3, length, 6).bfloat16(), state) for length in (4, 5)]
    # Torch rounds the gates too, so the two differ by a few of the dtype's steps.
    check_any_size(lambda _, *x: list(network(*x)), *calls, rtol=0, atol=2**-6)
