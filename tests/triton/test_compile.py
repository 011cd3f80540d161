"""The real launch path and compiler, with a stand-in for the driver."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnfast
from attnfast import backends
from attnfast.backends.base import problem_of
from attnfast.core.operands import Setting

pytest.importorskip("triton")
from benchmarks.machine_code import steps
from benchmarks.machine_code.offline import CHIPS, cases

KERNELS = {"score", "weighted_sum", "weights_backward", "softmax_backward"}
# The dtype of the first cases for this chip, so that the tests below find their kernels compiled.
DTYPE = cases("sm_90")[0].dtype
TANH = Setting("tanh", 0.0, "triton")


def zeros(*shape):
    return torch.zeros(shape, dtype=DTYPE)


@pytest.mark.parametrize(
    ("chip", "case"), [(chip, case) for chip in CHIPS for case in cases(chip)], ids=str
)
@pytest.mark.slow
def test_every_kernel_compiles(offline, monkeypatch, chip, case):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # the default that Triton 3.9 announces
    with offline.compiling_for(chip) as launches:
        case.run()
    factored = {"factor"} if case.queries > 16 and not case.bias else set()
    last = "low_rank_backward" if case.features else "activation_backward"
    assert {launch.name for launch in launches} - {"merge"} == KERNELS | factored | {last}
    assert_fit(launches, chip)


@pytest.mark.parametrize(
    ("chip", "case"), [(chip, case) for chip in CHIPS for case in steps.cases(chip)], ids=str
)
@pytest.mark.slow
def test_every_kernel_of_a_step_compiles(offline, monkeypatch, chip, case):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    with offline.compiling_for(chip) as launches:
        case.run()
    assert {launch.name for launch in launches} == steps.KERNELS
    assert_fit(launches, chip)


def assert_fit(launches, chip):
    target, shared_bytes = CHIPS[chip]
    for name, _, _, compiled in launches:
        assert compiled.metadata.target == target and compiled.kernel
        assert compiled.metadata.shared <= shared_bytes and compiled.metadata.enable_fp_fusion
        code = compiled.asm["ttir"]
        # All programs of `refresh` may set one flag to 1, in any order.
        assert ("tt.atomic" in code) == (name == "refresh") and not uses_tf32(code)
        # A branch that gives a mask compiles on most days only: see `functions.narrowed`.
        assert not re.search(r"scf\.if .* -> .*xi1>", code)


def uses_tf32(code):
    return re.search(r"tt\.dot.*inputPrecision = tf32 .*xf32> \*", code) is not None


@pytest.mark.slow
def test_the_machine_code_keeps_within_its_limits(offline):
    from benchmarks.machine_code import launches
    from benchmarks.machine_code.triton import report

    assert report() + launches.report("triton") == []


def test_a_planted_compile_error_is_caught(offline):
    import triton

    from tests.triton import planted

    with offline.compiling_for("sm_90"):
        planted.launch("widen", 1, torch.zeros(1), 2)
        with pytest.raises(triton.CompilationError, match="has no attribute 'to'"):
            planted.launch("widen", 1, torch.zeros(1), 1)


def test_a_planted_tf32_product_is_caught(offline):
    from tests.triton import planted

    with offline.compiling_for("sm_80") as launches:
        planted.launch("square", 1, torch.zeros(16, 16))
    assert uses_tf32(launches[0].compiled.asm["ttir"])


def test_too_much_shared_memory_is_caught(offline, monkeypatch):
    import triton

    from tests.triton import planted

    monkeypatch.setitem(CHIPS, "small", (CHIPS["sm_80"][0], 64))
    with offline.compiling_for("small"), pytest.raises(triton.OutOfResources):
        planted.launch("square", 1, torch.zeros(16, 16))


def test_lengths_from_1_to_1000_compile_a_handful_of_variants(offline):
    key, weight = zeros(3, 1000, 40), zeros(40)
    masks = torch.ones(1000, 3, 1001, dtype=torch.bool)
    with offline.compiling_for("sm_90") as launches:
        for length in range(1, 1001):
            rows = key[: 1 + length % 3, :length].contiguous()
            memory = attnfast.prepare(rows, rows, weight, key_lengths=[length] * len(rows))
            mask = masks[length - 1, : len(rows), :length] if length % 2 else None
            memory.attend(rows[:, 0], mask=mask, need_weights=True)
    assert len({launch.compiled.hash for launch in launches}) == 4  # two of them are `merge`


def test_training_on_new_lengths_compiles_nothing_more(offline):
    def variants(lengths):
        with offline.compiling_for("sm_90") as launches:
            for queries, keys in lengths:
                query, key = (zeros(2, n, 40).requires_grad_() for n in (queries, keys))
                context, _ = attnfast.additive_attention(query, key, key, zeros(40))
                context.backward(torch.zeros_like(context))
        return {launch.compiled.hash for launch in launches}

    assert variants([(n, 3 * n - 48) for n in range(17, 120)]) == variants([(20, 50), (20, 200)])


@pytest.mark.parametrize("beams", [1, 12])
def test_one_long_sentence_fills_the_chip(offline, beams):
    key = zeros(1, 4096, 40)
    with offline.compiling_for("sm_90") as launches:
        attnfast.prepare(key, key, zeros(40)).attend(zeros(1, beams, 40), need_weights=True)
    assert [launch.name for launch in launches] == ["score", "weighted_sum", "merge"]
    assert launches[0].grid[0] >= 132 and launches[1].grid[0] >= 128


def test_a_later_call_launches_the_same_on_its_own_tensors(offline):
    def call(start, length=9):
        query, key = zeros(2, 3, 40), zeros(2 * length * 40 + start)[start:].view(2, length, 40)
        with torch.no_grad():
            context, _ = attnfast.additive_attention(query, key, key, zeros(40))
        return {"query": query, "key": key, "value": key, "context": context}

    with offline.compiling_for("sm_90") as launches:
        tensors = [call(0), call(0), call(1), call(0, 10)]
    for first, later in zip(launches[:2], launches[2:4], strict=True):
        assert (later.compiled, later.grid[0]) == (first.compiled, first.grid[0])
        for name, given in first.arguments.items():
            if name in tensors[1]:
                assert later.arguments[name] == tensors[1][name].data_ptr()
            elif isinstance(given, torch.Tensor):
                assert (later.arguments[name] == 0) == (given.numel() == 0)
            else:
                assert later.arguments[name] == given
    # Another alignment needs another kernel, and another length other numbers.
    assert launches[4].compiled is not launches[0].compiled
    assert launches[6].arguments["keys"] == 10


@pytest.mark.parametrize("queries", [1, 17])
def test_a_large_batch_uses_the_first_axis_of_the_grid(offline, queries):
    query, key = zeros(1, queries, 8).expand(70_000, -1, -1), zeros(70_000, 2, 8).requires_grad_()
    with offline.compiling_for("sm_90") as launches:
        context, _ = attnfast.additive_attention(query, key, key[..., :0], zeros(8))
        context.sum().backward()
    assert all(len(launch.grid) == 1 for launch in launches)
    assert max(launch.grid[0] for launch in launches) >= 70_000


@pytest.mark.parametrize(
    ("chip", "batch", "keys", "message"),
    [
        ("sm_90", 2**31, 1, "split the batch"),
        ("gfx942", 2**26, 1, "split the batch"),
        ("sm_90", 1, 2**31, "must be at most"),
    ],
)
def test_sizes_beyond_a_grid_are_refused(offline, chip, batch, keys, message):
    query, key = (torch.empty(batch, rows, 8, device="meta") for rows in (1, keys))
    operands = {"query": query, "key": key, "score_vector": query[:, 0]}
    with offline.compiling_for(chip), pytest.raises(ValueError, match=message):
        backends.load("triton").forward(operands, problem_of(operands, TANH), None)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("queries", [1, 50])
def test_the_host_never_reads_a_tensor(offline, queries):
    query, key, live = zeros(2, queries, 40), zeros(2, 9, 40), torch.ones(2, 9, dtype=torch.bool)
    operands = {"query": query, "key": key, "value": key, "score_vector": torch.zeros(2, 40)}
    with offline.compiling_for("sm_90"), Operators() as seen:
        backend = backends.load("triton")
        context, weights = backend.forward(
            operands | {"live": live}, problem_of(operands, TANH), torch.float32
        )
        backend.backward(
            operands,
            problem_of(operands, TANH),
            {"weights": weights, "grad_context": context},
            ["key"],
        )
    assert {"new_empty"} <= seen.names <= {"empty", "new_empty", "sum"}
