"""Checks each load and store that Triton's interpreter makes, which it does not do itself."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


class Fault(Exception):
    pass


class _Tensor:
    """One argument of a launch, and who has touched each of its elements."""

    def __init__(self, name, tensor):
        self.name, self.start, self.size = name, tensor.data_ptr(), tensor.element_size()
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        offsets = np.zeros(1, np.int64)
        for length, stride in axes:
            offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
        self.addresses = self.start + np.unique(offsets) * self.size
        self.dense = self.addresses[-1] == self.start + (len(self.addresses) - 1) * self.size
        self.read, self.written = np.zeros((2, len(self.addresses)), np.int64)

    def find(self, addresses, low, high):
        """The addresses as numbers of elements, or None if one is not an element's."""
        if low < self.start or high > self.addresses[-1]:
            return None
        if self.dense:
            return (addresses - self.start) // self.size
        places = np.searchsorted(self.addresses, addresses)
        return places if (self.addresses[places] == addresses).all() else None


class Sanitiser:
    """Time is counted in phases. A program starts a new one, and so does each of its barriers."""

    def begin_launch(self, arguments):
        tensors = ((n, x) for n, x in arguments if isinstance(x, torch.Tensor) and x.numel())
        self.tensors = [_Tensor(name, x) for name, x in tensors]
        self.phase = 0

    def begin_program(self):
        self.barrier()
        self.first_phase = self.phase

    def barrier(self):
        self.phase += 1

    def check(self, pointers, mask, storing):
        if mask.data.dtype != bool:  # Triton 3.9 refuses these, and older ones let them pass
            raise Fault("a mask of integers: a scalar condition needs as_mask")
        active = np.broadcast_to(mask.data, pointers.data.shape)
        addresses = pointers.data[active].view(np.int64)
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        for tensor in self.tensors:
            elements = tensor.find(addresses, low, high)
            if elements is not None:
                return self._check_order(tensor, elements, storing)
        nearest = min(self.tensors, key=lambda tensor: abs(tensor.start - int(low)))
        raise Fault(f"{'store' if storing else 'load'} out of bounds, near {nearest.name}")

    def _check_order(self, tensor, elements, storing):
        written = tensor.written[elements]
        if written.any():
            if self._by_another_program(written):
                raise Fault(f"race on {tensor.name}: another program stored there")
            # Which thread holds which element is the compiler's choice, and varies by access.
            if (written == self.phase).any():
                raise Fault(f"race on {tensor.name}: no barrier since it was stored")
        read = tensor.read[elements]
        if not storing:
            tensor.read[elements] = np.where(read == 0, self.phase, read)
        elif self._by_another_program(read):
            raise Fault(f"race on {tensor.name}: another program loaded from there")
        else:
            tensor.written[elements] = self.phase

    def _by_another_program(self, phases):
        return ((phases > 0) & (phases < self.first_phase)).any()


def _before(owner, name, hook):
    real = getattr(owner, name)

    def replacement(*arguments, **options):
        hook(*arguments)
        return real(*arguments, **options)

    setattr(owner, name, replacement)


def _typed(argument, annotation):
    """The compiler obeys an int64 annotation. The interpreter goes by the value."""
    if annotation != "tl.int64":  # it rewrites kernels, which leaves annotations as text
        return argument
    return tl.tensor(interpreter.TensorHandle(np.array([argument], np.int64), tl.int64), tl.int64)


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    wide = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(wide, tl.float32)


def mend_bfloat16(builder):
    """The interpreter truncates where a GPU rounds, and multiplies the bits as integers."""
    cast, dot = builder.cast_impl, builder.create_dot

    def cast_impl(source, wanted):
        if wanted.scalar != tl.bfloat16:
            return cast(_widen(source), wanted)
        narrow = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(narrow.numpy(), tl.bfloat16)

    builder.cast_impl = cast_impl
    builder.create_dot = lambda a, b, *rest: dot(_widen(a), _widen(b), *rest)


def _blur(handle, operand, ulps):
    """Up to this many units in the last place off, as a function of the operand."""
    if handle.dtype.scalar != tl.float32:
        return handle
    bits = handle.data.view(np.int32)
    noise = (operand.data.view(np.uint32) * np.uint32(2654435761) >> 16) % (2 * ulps + 1)
    # Powers of two are exact on hardware too.
    inexact = np.isfinite(handle.data) & (operand.data.view(np.int32) & 0x7FFFFF != 0)
    inexact &= np.abs(handle.data) > 1e-37
    blurred = np.where(inexact, bits + noise.astype(np.int32) - ulps, bits)
    return interpreter.TensorHandle(blurred.view(np.float32), tl.float32)


def _approximate(builder):
    """Give exponentials and divisions the errors that NVIDIA allows its approximate ones."""
    exp, exp2, divide = builder.create_exp, builder.create_exp2, builder.create_fdiv
    builder.create_exp = lambda x: _blur(exp(x), x, 2)
    builder.create_exp2 = lambda x: _blur(exp2(x), x, 2)
    builder.create_fdiv = lambda x, y: _blur(divide(x, y), y, 1)


def _reuse_types():
    """Half of the interpreter's time goes into describing the same few types again."""
    new_block, new_tensor, blocks, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block(self, element, shape):
        if (key := (element.name, *map(int, shape))) not in blocks:
            new_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def skip_repeated_work(builder):
    """These save time, and change no result."""
    _reuse_types()
    # It computes each integer result again in 64 bits, for an assertion that is switched off.
    object.__setattr__(builder.options, "sanitize_overflow", False)
    # It builds its table of dtypes anew for every look-up.
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype
    # Each call of a helper patches triton.language again. Once, for good, is enough.
    for function in (tl.sum.fn, _widen):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()


def install():
    """Patch this process's interpreter for good."""
    sanitiser, builder = Sanitiser(), interpreter.interpreter_builder

    def begin_launch(executor, arguments, options):
        named = dict(zip(executor.arg_names, arguments, strict=False)) | options
        sanitiser.begin_launch(named.items())
        return [], {n: _typed(x, executor.fn.__annotations__.get(n)) for n, x in named.items()}

    # These two copy a GPU's tensors to the host and back. Ours are there already.
    interpreter.GridExecutor._init_args_hst = begin_launch
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    _before(builder, "set_grid_idx", lambda *_: sanitiser.begin_program())
    _before(builder, "create_barrier", lambda *_: sanitiser.barrier())
    _before(builder, "create_masked_load", lambda p, mask, *_: sanitiser.check(p, mask, False))
    _before(builder, "create_masked_store", lambda p, _, mask, *__: sanitiser.check(p, mask, True))
    mend_bfloat16(builder)
    _approximate(builder)
    skip_repeated_work(builder)
