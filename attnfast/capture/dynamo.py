"""Traces a call with Dynamo. Its private APIs are used here, in `dynamo_guards` and in `floats`.

It calls the tracer and not `torch.compile`. So no frame is intercepted, nothing is cached on any
code object, and the user's own caches, limits and stance play no part.
"""

import contextlib
import copy
import dataclasses
import math
import re
import types
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo import config, convert_frame, guards, utils
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._dynamo.variables.user_defined import UserDefinedClassVariable
from torch._guards import TracingContext
from torch.autograd import grad_mode
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true

from attnfast import heuristics
from attnfast.capture import fake_shapes
from attnfast.capture.dynamo_guards import DynamoGuards, is_needless_guard
from attnfast.capture.floats import FloatInputs
from attnfast.core.compiler_internals import MODULE_CALL
from attnfast.core.routing import tracing_for_search
from attnfast.core.torch_internals import constant_when_compiled
from attnfast.runtime.fx_graphs import SYMBOLIC, drops_between_layers, example, placeholders
from attnfast.runtime.refusal import OUR_CODE, OUR_FOLDER, CompilerUnavailable, Refusal, place_in
from attnfast.runtime.state import Local

# Whatever the user has set. If torch lacks one of these, nothing is captured.
_SETTINGS = {
    "allow_rnn": True,
    # All sizes but those of parameters are symbols, so that one capture serves every length.
    "assume_static_by_default": False,
    "automatic_dynamic_shapes": False,
    "force_nn_module_property_static_shapes": False,
    "force_parameter_static_shapes": True,
    "allow_unspec_int_on_nn_module": False,
    "specialize_int": False,
    "specialize_float": True,
    # Guards that Dynamo leaves out to save time.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_recursive_dict_tags_for_guards": False,
    # What it would drop, reorder or imitate ends the capture.
    "ignore_logger_methods": set(),
    "ignore_logging_functions": set(),
    "reorderable_logging_functions": set(),
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "replay_side_effects": True,
    "side_effect_replay_policy": "info",
    "install_free_tensors": False,
    "prepare_freezing": False,
    "log_compilation_metrics": False,
    "record_runtime_overhead": False,
    # With symbolic sizes its entries die with the trace, and making them costs more than they save.
    "fake_tensor_cache_enabled": False,
}
_SHAPE_SETTINGS = {"use_duck_shape": False, "backed_size_oblivious": False}
SET_GRAD_MODE = torch._C._set_grad_enabled
INFERENCE_MODE = (grad_mode._enter_inference_mode, grad_mode._exit_inference_mode)
AUTOCAST = (torch.amp._enter_autocast, torch.amp._exit_autocast)
# A step calls the second if it makes a module, as in `nn.Softmax(1)(x)`.
_WITHOUT_EFFECT = (torch._C._are_functorch_transforms_active, torch._C._log_api_usage_once)
# A capture cannot answer these: see `_ignore_bases`.
OF_VIEWS = {"_base", "_is_view", "storage_offset"}

# Its node lists a step's results, also those that Dynamo would hand on outside the graph, and
# keeps the given tensors that the step ignores.
_library = torch.library.Library("attnfast", "FRAGMENT")
_library.define("step_results(Tensor[] results, Tensor[] given) -> Tensor")
torch.library.register_fake("attnfast::step_results", lambda x, _: x[0].new_empty(0), lib=_library)
STEP_RESULTS = torch.ops.attnfast.step_results.default

dict_version: Any = torch._C._dynamo.guards.dict_version  # it changes whenever the dict does
OUR_GLOBALS = "G['__import_attnfast"  # how a source starts that is a global of one of our modules

# A rewritten frame reads sizes through functions that turn Dynamo off, for microseconds each.
_SIZE_READERS = {"call_size": Tensor.size, "call_stride": Tensor.stride}
_QUICK_UTILS = types.SimpleNamespace(**vars(utils) | _SIZE_READERS)

_OF_EXISTING_OBJECTS = AttributeMutationExisting | ValueMutationExisting
_CLASS_MATCH = GuardBuilder.CLASS_MATCH
_tracing: list["Trace"] = []  # under Dynamo's lock


def step_frame(function: Any, given: list[Tensor], context: tuple[Any, ...]) -> Tensor:
    """The frame of a step that `generate` repeats without Python."""
    _begin(False)
    results = function(given, *context)
    _end(False)
    return STEP_RESULTS(results, given)


def call_frame(function: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame of a method that the user's own loop calls."""
    _begin(True)
    result = function(module, *args, **kwargs)
    _end(True)
    return result


@constant_when_compiled
def _begin(is_call: bool) -> None:
    (trace,) = _tracing
    trace.output = InstructionTranslator.current_tx().output
    output: Any = trace.output
    output.side_effects._capture_user_stacks = True  # newer torches keep them only for their logs
    output.random_calls, dispatch = _NoRandomCalls(), output.fake_mode.dispatch

    def note_effects(operator: Any, *arguments: Any) -> Any:
        # A batch norm updates its statistics without declaring it.
        is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        trace.has_effects |= is_random or "batch_norm" in str(operator)
        return dispatch(operator, *arguments)

    output.fake_mode.dispatch = note_effects
    _ignore_bases(output)
    if is_call:
        _refuse_loops(output, trace.floats)


@constant_when_compiled
def _end(is_call: bool) -> None:
    """Check the side effects, and note what Dynamo forgets once it is done."""
    (trace,) = _tracing
    output, effects = trace.output, trace.output.side_effects
    output.random_calls = output.random_calls[:]
    if output.random_calls or effects.tensor_hooks:
        raise Refusal("it registers a hook on a tensor, or calls Python's random")
    trace.has_effects |= any(map(drops_between_layers, output.graph.nodes))
    modified = effects._get_modified_vars()
    for edited in [x for x in modified if isinstance(x.mutation_type, _OF_EXISTING_OBJECTS)]:
        trace.edits_objects = True
        if not is_call:
            (stack, *_) = effects.mutation_user_stacks.get(edited) or [()]
            raise Refusal(
                "it changes a Python object or variable that outlives it", place_in(stack)
            )
        with contextlib.suppress(NotImplementedError):  # such as a closure's cell
            kind = edited.python_type()  # Dynamo keeps the order of plain lists and dicts only
            if issubclass(kind, list | dict | set) and kind not in (list, dict):
                raise Refusal(f"it edits a container of type {kind.__name__}")
    # Dynamo takes any class that it finds through a closure for `__class__`, and trusts it.
    for source, variable in output.variable_tracker_cache.items():
        if issubclass(type(variable), UserDefinedClassVariable):
            install_guard(source.make_guard(_CLASS_MATCH))
    numbers = [x for x in output.graph.nodes if isinstance(example(x), (*SYMBOLIC, int, float))]
    trace.numbers = {x: (x.target, x.args, example(x)) for x in numbers}


class _NoRandomCalls(list[Any]):
    def __len__(self) -> NoReturn:
        """Dynamo asks this just before it really draws a number from Python's generator."""
        raise Refusal("it calls Python's random", place_in(TracingContext.extract_stack()))


def _ignore_bases(output: Any) -> None:
    """Stop Dynamo from guarding on view metadata."""
    describer = output.fake_mode.fake_tensor_converter.meta_converter.describer
    describe, no_view = describer.describe_tensor, dict.fromkeys(["base", "view_func"])

    def describe_tensor(*arguments: Any, **options: Any) -> Any:
        # No guard says which inputs share memory, so the graph must not learn it either.
        describer.lookup_storage.clear()
        whole = describe(*arguments, **options)
        return dataclasses.replace(whole, is_view=False, storage_offset=0, **no_view)

    describer.describe_tensor = describe_tensor


def _refuse_loops(output: Any, floats: FloatInputs) -> None:
    create = output.root_tracer.create_node

    def create_node(*arguments: Any, **options: Any) -> fx.Node:
        node = create(*arguments, **options)
        if len(node.graph.nodes) > heuristics.MOST_NODES:
            raise Refusal(f"it has more than {heuristics.MOST_NODES} operations")
        if node.target in (torch.gru, torch.lstm) and not _is_one_step(*node.args):
            raise Refusal("it runs a recurrent network over a whole sequence")
        for given in node.all_input_nodes:
            floats.check_is_no_size(example(given))
        parameters = [x for x in node.all_input_nodes if isinstance(example(x), torch.nn.Parameter)]
        if any(len(x.users) > heuristics.MOST_USES_OF_A_PARAMETER for x in parameters):
            raise Refusal("it uses one weight again and again, as a loop does")
        return node

    output.root_tracer.create_node = create_node


def _is_one_step(rows: Any, _: Any, weights: Any, *settings: Any) -> bool:
    """Whether `torch.gru` or `torch.lstm` with these arguments runs on a single position."""
    is_packed = len(settings) != 6 or not isinstance(weights, list | tuple)
    return not is_packed and statically_known_true(example(rows).shape[int(settings[-1])] == 1)


class Trace:
    """One traced call. A source is a Python expression for what it read, starting at L or G."""

    output: Any  # Dynamo's own record
    # Each node that gives a number, even if nothing uses it, with its function, arguments, value.
    numbers: dict[fx.Node, tuple[Any, tuple[Any, ...], Any]]
    has_effects = False  # whether it may draw random numbers or update statistics
    edits_objects = False  # Python's, that outlive it

    def __init__(self, frame: Callable[..., Any], local: Local, floats: FloatInputs) -> None:
        self.local, self._code, self.floats = local, frame.__code__, floats
        self._globals = dict(globals())  # Dynamo leaves names there, so each trace gets its own
        self.names = dict(guards._get_closure_vars(), G=self._globals, math=math, torch=torch)

    def _record(self) -> None:
        try:
            frame = types.FunctionType(self._code, self._globals)
            captured = convert_frame.fullgraph_capture(frame, tuple(self.local.values()))
        except (TorchDynamoException, GuardOnDataDependentSymNode) as error:
            if isinstance(cause := error.__cause__ or error.__context__, Refusal):
                raise cause from None
            said = str(error).strip().splitlines()[0]
            reason = f"Dynamo cannot follow it ({said})"
            if "data-dependent" in said.lower():
                reason = "it reads a tensor's values into Python, as `if tensor:` does"
            raise Refusal(reason, place_in(getattr(error, "real_stack", None) or ())) from None
        if (recorded := captured.backend_input) is None:
            raise Refusal("it computes nothing with tensors")
        self.graph: fx.Graph = recorded.graph_module.graph
        self.codes: list[types.CodeType] = self.output.traced_code
        self.arguments: list[Any] = recorded.example_inputs  # the real ones, for the placeholders
        self._shapes: Any = recorded.fake_mode.shape_env
        self._rewritten = captured.graph_capture_output.bytecode, recorded.backend_id
        erase_calls(self.graph, _WITHOUT_EFFECT)
        self.floats.unwrap(self.graph)
        for node in placeholders(self.graph):
            node.meta["source"] = node._dynamo_source.name  # type: ignore[attr-defined]

    def frame_around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Dynamo's rewrite of the frame: it calls `run`, then builds the result and the effects."""
        code, graph_name = self._rewritten
        names = {name: _QUICK_UTILS if x is utils else x for name, x in self._globals.items()}
        return types.FunctionType(code, names | {graph_name: run})

    @property
    def guarded_sources(self) -> list[str]:
        """The guarded expressions and their parents."""
        found = {}
        for guard in self.output.guards:
            source = guard.originating_source
            while source is not None and source not in found:
                found[source] = source.name
                source = getattr(source, "base", None)
        return [name for name in found.values() if name]

    def source_of_size(self, text: str) -> str:
        """An expression of symbols, with each symbol's source in its place."""
        sources = {str(symbol): x for symbol, x in self._shapes.var_to_sources.items()}

        def source(symbol: re.Match[str]) -> str:
            of_float = self.floats.sources.get(symbol[0])
            return of_float or next(x.name for x in sources[symbol[0]] if not x.is_ephemeral())

        return re.sub(r"\b(s|zf)\d+\b", source, text)

    def symbolic_sources(self) -> set[str]:
        """The sources of the numbers that no guard holds to one value."""
        equations = [x.expr for x in self._shapes.guards if isinstance(x.expr, sympy.Eq)]
        fixed = {str(y) for x in equations for y in x.free_symbols}
        floats = {source for name, source in self.floats.sources.items() if name not in fixed}
        return floats.union(self.sources_with(set(map(str, self._shapes.var_to_sources))))

    def sources_with(self, symbols: Container[str]) -> list[str]:
        """The sources of all sizes and numbers that are known to be made of these symbols."""
        return [
            source.name
            for symbol, sources in self._shapes.var_to_sources.items()
            if any(str(x) in symbols for x in self._shapes.replace(symbol).free_symbols)
            for source in sources
            if not source.is_ephemeral()
        ]

    def guarded_relations(self) -> list[Any]:
        """What the trace holds true of its symbols, as sympy's relations."""
        shapes = self._shapes
        asserted = [x for own in shapes.deferred_runtime_asserts.values() for x in own]
        found = [shapes.replace(x.expr) for x in (*shapes.guards, *asserted)]
        return [x for x in dict.fromkeys(found) if x is not sympy.true]

    def forget_guards(self, is_needless: Callable[[Any], bool]) -> None:
        shapes = self._shapes
        shapes.guards[:] = [x for x in shapes.guards if not is_needless(shapes.replace(x.expr))]

    def name_for(self, constant: object) -> str:
        self.names[name := f"constant_{len(self.names)}"] = constant
        return name

    def reader(self, sources: Iterable[str]) -> Callable[[Local], list[Any]]:
        return eval(compile(f"lambda L: [{', '.join(sources)}]", OUR_CODE, "eval"), self.names)

    def fix_bound_sizes(self) -> None:
        """Make constants of the sizes whose product must be constant, so that they compare."""
        equations = [x.expr for x in self._shapes.guards if isinstance(x.expr, sympy.Eq)]
        bound = {y for x in equations if x.rhs.is_Integer and x.lhs.is_Mul for y in x.free_symbols}
        for size in map(example, placeholders(self.graph)):
            if isinstance(size, torch.SymInt) and size.node.expr in bound:
                int(size)

    def free_unused_strides(self) -> None:
        """Do not guard the stride of a size of 1, in which a loop's first state often differs."""
        for layout in self.output.input_source_to_sizes_strides.values():
            pairs = zip(layout["size"], layout["stride"], strict=True)
            layout["stride"] = [None if type(x) is int and x == 1 else step for x, step in pairs]

    def build_guards(self, without: Container[str], may_be_one: Sequence[str]) -> DynamoGuards:
        """Guard all but these sources. It comes last, as comparing symbolic sizes adds guards."""
        kept, tracked = self.output.guards.inner, self.output.tracked_fakes
        names = {guard.name for guard in kept}
        for guard in [x for x in kept if x.name in without or is_needless_guard(x, names)]:
            kept.remove(guard)
        tracked[:] = [x for x in tracked if not x.source.name.endswith("._base")]  # `_ignore_bases`
        return DynamoGuards(self._code, self.output, self.sources_with(may_be_one))


@contextlib.contextmanager
def tracing(
    frame: Callable[..., Any], local: Local, floats: Collection[str] = ()
) -> Iterator[Trace]:
    """Trace one of the two frames, with these floats as inputs. Nothing of the user's is run."""
    if config.disable:
        raise CompilerUnavailable("torch's compiler is disabled")
    # A forked process may have the lock without the thread that would release it.
    if not convert_frame.compile_lock.acquire(blocking=False):
        raise CompilerUnavailable("torch's compiler is busy in another thread")
    with contextlib.ExitStack() as stack:
        stack.callback(convert_frame.compile_lock.release)
        stack.enter_context(config.patch(_SETTINGS))
        stack.enter_context(shapes_config.patch(_SHAPE_SETTINGS))  # type: ignore[attr-defined]
        stack.callback(utils.counters.update, copy.deepcopy(utils.counters))
        stack.callback(utils.counters.clear)
        stack.enter_context(fake_shapes.corrected())
        if frame is not call_frame:
            stack.enter_context(tracing_for_search())
        stack.enter_context(utils.get_metrics_context())
        stack.enter_context(utils.dynamo_timed("attnfast"))
        _tracing.append(trace := Trace(frame, local, FloatInputs(floats)))
        stack.enter_context(trace.floats.traced())
        stack.callback(_tracing.clear)
        stack.callback(vars(trace).clear)  # Dynamo's objects outlive it, and know of it
        stack.enter_context(mock.patch.object(convert_frame, "trace_frame", _trace_frame))
        stack.enter_context(mock.patch.object(torch_variables, "tracing_state_functions", _answers))
        with _function_modes_set_aside(in_the_frame=False):
            trace._record()
        yield trace


_bare_trace_frame = convert_frame.trace_frame.__wrapped__  # type: ignore[attr-defined]
_WRAPPERS_NAMES = convert_frame.trace_frame.__code__.co_names
_DYNAMOS_ANSWERS = torch_variables.tracing_state_functions()


def _function_modes_set_aside(in_the_frame: bool) -> contextlib.AbstractContextManager[Any]:
    """Suspend torch function modes where this torch does, so a default device is traced."""
    is_here = ("torch_function_mode_stack_state_mgr" in _WRAPPERS_NAMES) == in_the_frame
    return torch_function_mode_stack_state_mgr if is_here else contextlib.nullcontext()


def _answers() -> dict[Any, Any]:
    """What `is_compiling` and its like say while tracing: no, except to attnfast's own code."""
    code = _tracing[0].output.current_tx.f_code if "output" in vars(_tracing[0]) else None
    if code is None or code.co_filename.startswith(OUR_FOLDER) or code.co_name == MODULE_CALL:
        return _DYNAMOS_ANSWERS
    return dict.fromkeys(_DYNAMOS_ANSWERS, False)


def _trace_frame(*arguments: Any, **options: Any) -> Any:
    """Dynamo's `trace_frame`, without its rewinding of all threads' random generators."""
    with (
        torch._C._PreserveDispatchKeyGuard(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        utils.maybe_disable_inference_mode(),
        utils.maybe_disable_inference_mode_for_fake_prop(),
        _function_modes_set_aside(in_the_frame=True),
    ):
        return _bare_trace_frame(*arguments, **options)


def erase_calls(graph: fx.Graph, functions: Container[Any]) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and node.target in functions and not node.users:
            graph.erase_node(node)
