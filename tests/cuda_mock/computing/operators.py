"""Replaces each of torch's CUDA kernels by one that runs the CPU's on the same memory."""

import contextlib
import functools
import warnings

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.cuda_mock.computing import launches
from tests.cuda_mock.computing.definitions import DEFINITIONS

# These launch no kernel, or only call other operators.
_NATIVE = {
    "_cudnn_init_dropout_state",
    "_cudnn_rnn_flatten_weight",
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
}
# These have one kernel for all devices, which would go on to a GPU's code.
_COMPOSITE = {"convolution", "copy_"}
_INDEXING = {"index", "_index_put_impl_"}  # their indices may be on the host

_library = torch.library.Library("aten", "IMPL")


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for qualified in torch._C._dispatch_get_all_op_names():
            space, _, name = qualified.partition("::")
            kind, _, overload = name.partition(".")
            is_chosen = name in _COMPOSITE or has_kernel(qualified, "CUDA")
            if space != "aten" or kind in _NATIVE or not is_chosen:
                continue
            operator = getattr(getattr(torch.ops.aten, kind), overload or "default")
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                _library.impl(name, _kernel_for(operator), "CUDA", with_keyset=True)


def _kernel_for(operator):
    if operator is not torch.ops.aten.copy_.default:
        return lambda _, *args, **kwargs: _Call(operator, args, kwargs).run()
    native = torch.library.get_kernel(operator, "CUDA")

    def copy(keys, target, source, non_blocking=False):
        if target.device == source.device or not isinstance(source, Tensor):
            return _Call(operator, (target, source), {}).run()
        if target.is_cuda and source.is_cuda:
            return target.copy_(source.cpu())
        return native.call_boxed(keys, target, source, non_blocking)  # a transfer, and its wait

    return copy


def _tensors_in(nest):
    return [x for x in tree_leaves(nest) if isinstance(x, Tensor)]


def _on_host(x):
    if isinstance(x, Tensor):
        return launches.alias_of(x) if x.is_cuda else x.clone()
    return launches.HOST if isinstance(x, torch.device) else x


@functools.cache
def _parameters_of(operator):
    """The names of all, of its `out` arguments, and of those that it edits otherwise."""
    parameters = operator._schema.arguments
    written = [x for x in parameters if x.alias_info and x.alias_info.is_write]
    outs = [x.name for x in written if x.is_out]
    return [x.name for x in parameters], outs, [x.name for x in written if not x.is_out]


class _Call:
    def __init__(self, operator, args, kwargs):
        self.operator, self.kind = operator, operator.overloadpacket.__name__
        self.names, self.outs, self.edited = _parameters_of(operator)
        self.given = dict(zip(self.names, args, strict=False)) | kwargs
        self.generator = self.given.pop("generator", None)

    def run(self):
        with torch._C.DisableTorchFunction():
            self.device = self._checked_device()
            if self._waits():
                torch.cuda.current_stream(self.device).synchronize()
            aliases = tree_map(_on_host, self.given)
            is_capturing = launches.is_capturing(self.device)
            # In a capture the inputs hold nothing yet, and this only finds the results' shapes.
            inputs = tree_map(self._stand_in, self.given) if is_capturing else aliases
            early = self._compute(inputs, advances=not is_capturing)
            results, targets = self._results_like(early)

            def work():
                computed = self._compute(aliases, advances=True) if is_capturing else early
                for target, result in zip(targets, _tensors_in(computed), strict=False):
                    target.copy_(result)

            launches.launch(self.kind, self.device, [*_tensors_in(aliases), *targets], work)
            return results

    def _checked_device(self):
        tensors = _tensors_in(self.given)
        devices = {x.device for x in tensors if x.is_cuda}
        strays = {x.device for x in tensors if not x.is_cuda and x.dim()}
        if len(devices) > 1 or (strays and self.kind not in _INDEXING):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.kind} got "
                f"{devices | strays}"
            )
        device = devices.pop() if devices else self.given["device"]
        return torch.device("cuda", torch.cuda._utils._get_device_index(device, optional=True))

    def _waits(self):
        """Whether a GPU's kernel would make the host wait, which a capture forbids."""
        if self.kind in _INDEXING:
            return any(
                x.is_cpu or x.dtype == torch.bool for x in _tensors_in(self.given["indices"])
            )
        tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
        return any(tag in self.operator.tags for tag in tags)

    @staticmethod
    def _stand_in(x):
        if isinstance(x, Tensor) and x.is_cuda:
            return torch.zeros_like(x, device=launches.HOST)
        return _on_host(x)

    def _compute(self, inputs, advances):
        function = DEFINITIONS.get(self.operator, self.operator)
        outs = {name: tree_map(lambda x: x.new_empty(0), inputs[name]) for name in self.outs}
        arguments = inputs | outs
        if isinstance(arguments.get("other"), int | float) or isinstance(
            arguments.get("self"), int | float
        ):
            function = self.operator.overloadpacket  # a number that torch had wrapped as a tensor
        positional = [arguments.pop(name) for name in self.names[:1] if name in arguments]
        try:
            with self._seeded(advances):
                return function(*positional, **arguments)
        except IndexError as error:
            if "Dimension out of range" in str(error):  # the host checks that
                raise
            raise RuntimeError(f"CUDA error: device-side assert triggered ({error})") from None

    @contextlib.contextmanager
    def _seeded(self, advances):
        """The CPU draws numbers that depend on the state of the device's generator alone."""
        is_random = torch.Tag.nondeterministic_seeded in self.operator.tags
        if not is_random or self.given.get("dropout") == 0 or self.given.get("train") is False:
            yield
            return
        generator = self.generator or torch.cuda.default_generators[self.device.index]
        with launches.running, torch.random.fork_rng([]):
            if advances:
                seed, offset = generator.initial_seed(), generator.get_offset()
                torch.default_generator.manual_seed(hash((seed, offset)))
                generator.set_offset(offset + 4)
            yield

    def _results_like(self, computed):
        """What the operator returns, and the aliases that the computed tensors are copied to."""
        returns = self.operator._schema.returns
        if self.outs:
            made = [self.given[name] for name in self.outs]
            for out, result in zip(_tensors_in(made), _tensors_in(computed), strict=True):
                if out.shape != result.shape:
                    out.resize_(result.shape)
            results = made[0] if len(made) == 1 else tuple(made)
        elif returns and returns[0].alias_info:
            return self.given[self.edited[0]], []
        else:
            new = functools.partial(torch.empty_like, device=self.device)
            results = tree_map_only(Tensor, new, computed)
        return results, list(map(launches.alias_of, _tensors_in(results)))
