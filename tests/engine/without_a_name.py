"""For each name on the command line, uses attnfast in a fork where only attnfast cannot see it.

It prints what went wrong.
"""

import builtins
import os
import pkgutil
import sys
import traceback
import types
import warnings

import torch
import torch._dynamo
import torch._inductor
from torch import nn

# These are not reached without a GPU, or without the compile backend.
UNREACHED = ("_cuda_", "_inductor", "_thnn_", "compiled_autograd")
# The layers have a stand-in for these, with which nothing else changes.
SPARE = ("_is_exporting_flag", "_ops.aten")
# Only a profile's traces use these. Without one, it gives the totals and reports the error.
OF_A_PROFILE = ("torch.autograd._enable_record_function", "torch._C._dynamo.eval_frame")


def is_ours(frame):
    while frame.f_globals.get("__name__") in ("pkgutil", "unittest.mock"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("attnfast")


def hide(name):
    path, _, attribute = name.rpartition(".")
    owner, real_import = pkgutil.resolve_name(path), builtins.__import__
    if not isinstance(owner, types.ModuleType):  # then its holder goes
        return hide(path)

    def without_it(method):
        def find(module, wanted):
            if wanted == attribute and is_ours(sys._getframe(1)):
                raise AttributeError(f"{name} is gone")
            return getattr(super(hiding, module), method)(wanted)

        return find

    def import_without_it(module, globals=None, locals=None, fromlist=(), level=0):
        if name in [f"{module}.{x}" for x in fromlist or ()] and is_ours(sys._getframe(1)):
            raise ImportError(f"{name} is gone")
        return real_import(module, globals, locals, fromlist, level)

    methods = {
        x: without_it(x) for x in ("__getattribute__", "__getattr__") if hasattr(type(owner), x)
    }
    hiding, builtins.__import__ = type("Hiding", (type(owner),), methods), import_without_it
    object.__setattr__(owner, "__class__", hiding)


def use_attnfast():
    import attnfast
    from attnfast import heuristics
    from tests.engine.common import check_search
    from tests.fused.common import let_small_problems_count
    from tests.fused.small import Decoder, check_same, new_keys

    let_small_problems_count(setattr)
    heuristics.STEPS_BEFORE_CAPTURE = heuristics.STEPS_BEFORE_FIRST_CAPTURE = 5
    layer, query, keys = attnfast.AdditiveAttention(12, 12, 8), torch.randn(3, 12), new_keys()
    results = [layer(query, layer.prepare(keys))[0]]
    with attnfast.use_backend("reference"):
        results.append(layer(query, keys)[0])
    torch.testing.assert_close(
        *[(x, torch.autograd.grad(x.sum(), list(layer.parameters()))) for x in results]
    )
    small = attnfast.quantize(layer.key_proj)
    torch.testing.assert_close(
        small(keys), keys @ small.weight.T + small(0 * keys), atol=0.05, rtol=0
    )
    report = check_same(Decoder, lambda model: model(keys))
    check_search(lambda _, x: (x, x * 0.5), torch.randn(2, 6), nn.Identity(), beam=1, n_best=1)
    return "fused:" in report


def check_without(name):
    hide(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_on = use_attnfast()
    said = [str(x.message) for x in caught if "attnfast" in str(x.message)]
    assert len(said) == (not is_on), said
    is_needless = name in OF_A_PROFILE or any(x in name for x in UNREACHED + SPARE)
    assert not is_on or is_needless, "the engine is on"


torch.set_num_threads(1)
for name in sys.argv[1:]:
    if os.fork() == 0:
        try:
            check_without(name)
        except BaseException:
            print(name, traceback.format_exc(limit=-3), flush=True)
        os._exit(0)
    if os.wait()[1]:
        print(name, "ended the process")
