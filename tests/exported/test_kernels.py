"""Every operation of the decoders that people run has a CPU kernel."""

import pytest

from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls import calls_for, torch_is_faster
from attnfast.program.sizes import symbol
from tests.engine.common import check_search, program_of
from tests.exported.decoders import DECODERS


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize(
    ("count", "beam"),
    [(3, 2), *[pytest.param(*x, marks=pytest.mark.slow) for x in ((1, 1), (1, 2), (3, 1))]],
)
def test_every_operation_has_a_kernel(captures_at_once, name, count, beam):
    decoder = DECODERS[name]()
    options = {"beam": beam, "n_best": 1, **decoder.options}
    check_search(decoder.step, decoder.first_state(count, 7), decoder.output, **options)
    operations = program_of(decoder.step).operations
    assert [x for x in operations if not calls_for(x) or torch_is_faster(x)] == []


def convolution(positions, *weight):
    def view(*shape):
        return View(0, (), (), 0, "float32", "cpu").laid_out(shape)

    arguments = {"input": view(1, weight[1], positions), "weight": view(*weight), "groups": 1}
    return Operation("aten.conv1d.default", arguments, (view(1, weight[0], positions),))


def test_only_a_large_and_deep_convolution_is_left_to_torch():
    assert torch_is_faster(convolution(1000, 512, 512, 3))
    assert not torch_is_faster(convolution(1000, 512, 512, 1))
    assert not torch_is_faster(convolution(100_000, 10, 1, 201))
    of_any_length = convolution(symbol("keys"), 64, 64, 3)
    assert torch_is_faster(of_any_length, {"keys": 10_000}) and not torch_is_faster(of_any_length)
