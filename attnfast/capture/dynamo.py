"""Records a step with Dynamo. This file has all of Dynamo's private APIs that attnfast uses.

It calls the tracer and not `torch.compile`. So no frame is intercepted, nothing is cached on any
code object, and the user's own caches, limits and stance play no part.
"""

import contextlib
import copy
import dataclasses
import random
import traceback
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo import config, convert_frame, exc, guards, utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._dynamo.variables.user_defined import UserDefinedClassVariable
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from attnfast import heuristics
from attnfast.capture import fake_shapes
from attnfast.core.torch_internals import constant_when_compiled
from attnfast.runtime.refusal import Refusal, place_in

# Whatever the user has set. A torch that lacks one of these has no such shortcut.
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
}
_SHAPE_SETTINGS = {"use_duck_shape": False, "backed_size_oblivious": False}
SET_GRAD_MODE = torch._C._set_grad_enabled
INFERENCE_MODE = (
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)
AUTOCAST = (torch.amp._enter_autocast, torch.amp._exit_autocast)
# A step calls the second if it makes a module, as in `nn.Softmax(1)(x)`.
_WITHOUT_EFFECT = (torch._C._are_functorch_transforms_active, torch._C._log_api_usage_once)
# A call's capture cannot answer these: see `_ignore_bases`.
OF_VIEWS = {"_base", "_is_view", "storage_offset"}

# Its node lists a step's results, also those that Dynamo would hand on outside the graph, and
# keeps the given tensors that the step ignores.
_library = torch.library.Library("attnfast", "FRAGMENT")
_library.define("step_results(Tensor[] results, Tensor[] given) -> Tensor")
torch.library.register_fake("attnfast::step_results", lambda x, _: x[0].new_empty(0), lib=_library)
STEP_RESULTS = torch.ops.attnfast.step_results.default

dict_version: Any = torch._C._dynamo.guards.dict_version  # it changes whenever the dict does
OUR_GLOBALS = "G['__import_attnfast"  # how a source starts that is a global of one of our modules

_tracing: list[Any] = []  # Dynamo's output graph, under its lock


@constant_when_compiled
def _note_tracer() -> None:
    output: Any = InstructionTranslator.current_tx().output
    output.side_effects._capture_user_stacks = True  # newer torches keep them only for their logs
    _tracing[:] = [output]


@constant_when_compiled
def _ignore_bases() -> None:
    """Or there would be guards on whether each tensor is a view, on its base and on its offset."""
    (output,) = _tracing
    describer = output.fake_mode.fake_tensor_converter.meta_converter.describer
    describe = describer.describe_tensor

    def describe_tensor(*arguments: Any, **options: Any) -> Any:
        # No guard says which inputs share memory, so the graph must not learn it either.
        describer.lookup_storage.clear()
        whole = describe(*arguments, **options)
        return dataclasses.replace(
            whole, is_view=False, base=None, view_func=None, storage_offset=0
        )

    describer.describe_tensor = describe_tensor


@constant_when_compiled
def _refuse_loops() -> None:
    (output,) = _tracing
    create = output.root_tracer.create_node

    def create_node(*arguments: Any, **options: Any) -> fx.Node:
        node = create(*arguments, **options)
        if len(node.graph.nodes) > heuristics.MOST_NODES:
            raise Refusal(f"it has more than {heuristics.MOST_NODES} operations")
        if node.target in (torch.gru, torch.lstm) and not is_one_step(node):
            raise Refusal("it runs a recurrent network over a whole sequence")
        for source in node.all_input_nodes:
            is_parameter = isinstance(source.meta.get("example_value"), torch.nn.Parameter)
            if is_parameter and len(source.users) > heuristics.MOST_USES_OF_A_PARAMETER:
                raise Refusal("it uses one weight again and again, as a loop does")
        return node

    output.root_tracer.create_node = create_node


def is_one_step(network: fx.Node) -> bool:
    """For a node of `torch.gru` or `torch.lstm`."""
    given: Any = network.args
    if len(given) != 9 or not isinstance(given[2], list | tuple):  # a packed sequence
        return False
    return statically_known_true(given[0].meta["example_value"].shape[int(given[8])] == 1)


@constant_when_compiled
def _check_can_be_replayed() -> None:
    """Dynamo draws such numbers before its graph, and registers such hooks after it."""
    (output,) = _tracing
    if output.random_calls:
        codes = [code for code in output.traced_code if "random" in code.co_names]
        place = place_in((code.co_filename, code.co_firstlineno) for code in codes)
        raise Refusal("it calls Python's random", place)
    if output.side_effects.tensor_hooks:
        raise Refusal("it registers a hook on a tensor")


def _edited_objects(effects: Any) -> list[Any]:
    """Dynamo's variables for those that were there before the call."""
    existing = AttributeMutationExisting | ValueMutationExisting
    return [x for x in effects._get_modified_vars() if isinstance(x.mutation_type, existing)]


@constant_when_compiled
def _check_edited_containers() -> None:
    """Dynamo keeps the order of plain lists and dicts only."""
    (output,) = _tracing
    for variable in _edited_objects(output.side_effects):
        with contextlib.suppress(NotImplementedError):  # such as a closure's cell
            kind = variable.python_type()
            if issubclass(kind, list | dict | set) and kind not in (list, dict):
                raise Refusal(f"it edits a container of type {kind.__name__}")


@constant_when_compiled
def _check_has_no_side_effects() -> None:
    """Dynamo would do these outside its graph, at every call. It forgets them once it is done."""
    (output,) = _tracing
    if edited := _edited_objects(output.side_effects):
        (stack, *_) = output.side_effects.mutation_user_stacks.get(edited[0]) or [()]
        raise Refusal("it changes a Python object or variable that outlives it", _place(stack))


@constant_when_compiled
def _guard_classes() -> None:
    """Dynamo takes any class that it finds through a closure for `__class__`, and trusts it."""
    (output,) = _tracing
    for source, variable in output.variable_tracker_cache.items():
        if issubclass(type(variable), UserDefinedClassVariable):
            guards.install_guard(source.make_guard(guards.GuardBuilder.CLASS_MATCH))


def step_frame(function: Any, given: list[Tensor], context: tuple[Any, ...]) -> Tensor:
    """For a step that a loop of ours repeats without Python."""
    _note_tracer()
    results = function(given, *context)
    _check_can_be_replayed()
    _check_has_no_side_effects()
    _guard_classes()
    return STEP_RESULTS(results, given)


def call_frame(function: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a method that the user's own loop calls."""
    _note_tracer()
    _ignore_bases()
    _refuse_loops()
    result = function(module, *args, **kwargs)
    _check_can_be_replayed()
    _check_edited_containers()
    _guard_classes()
    return result


def source_of_given(place: int) -> str:
    return f"L['given'][{place}]"


def source_of_context(place: int) -> str:
    return f"L['context'][{place}]"


class DynamoGuards(guards.CheckFunctionManager):
    """Dynamo tells its cache when an object that it knows by id dies. Here there is no cache."""

    def __init__(self, code: types.CodeType, output: Any) -> None:
        self._known: list[weakref.ref[Any]] = []
        self._dead: list[weakref.ref[Any]] = []
        super().__init__(code, output)

    def id_ref(self, obj: object, obj_str: str) -> int:
        with contextlib.suppress(TypeError):
            self._known.append(weakref.ref(obj, self._dead.append))
        return id(obj)

    def hold(self, local: dict[str, Any]) -> bool:
        return not self._dead and self.guard_manager.check(local)


class RewrittenFrame(NamedTuple):
    """Dynamo's rewrite of a frame. It calls the graph, then builds the result and the effects."""

    code: types.CodeType
    names: dict[str, Any]
    graph_name: str

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """It takes the frame's arguments. `run` takes the graph's place."""
        return types.FunctionType(self.code, {**self.names, self.graph_name: run})


class Trace(NamedTuple):
    """A source is a Python expression for something that the step read, starting at L or G."""

    graph: fx.Graph
    output: Any  # Dynamo's own record
    names: dict[str, Any]  # G, and the helpers that sources call
    fake_mode: Any
    frame: types.CodeType
    replay: RewrittenFrame
    arguments: list[Any]  # the real ones, for the graph's placeholders

    @property
    def codes(self) -> list[types.CodeType]:
        return self.output.traced_code

    @property
    def guarded_sources(self) -> list[str]:
        """With all that lies on the way to each."""
        found = {}
        for guard in self.output.guards:
            source = guard.originating_source
            while source is not None and source not in found:
                found[source] = source.name
                source = getattr(source, "base", None)
        return [name for name in found.values() if name]

    def source_of(self, placeholder: fx.Node) -> str:
        return placeholder._dynamo_source.name  # type: ignore[attr-defined]

    def source_of_symbol(self, symbol: sympy.Symbol) -> str:
        sources = self.fake_mode.shape_env.var_to_sources[symbol]
        return next(source.name for source in sources if not source.is_ephemeral())

    def fix_bound_sizes(self) -> None:
        """Sizes whose product must be a constant become constants, which compare as they should."""
        shapes = self.fake_mode.shape_env
        equations = [x.expr for x in shapes.guards if isinstance(x.expr, sympy.Eq)]
        bound = {y for x in equations if x.rhs.is_Integer and x.lhs.is_Mul for y in x.free_symbols}
        for node in self.graph.find_nodes(op="placeholder"):
            size = node.meta.get("example_value")
            if isinstance(size, torch.SymInt) and size.node.expr in bound:
                int(size)

    def free_unused_strides(self) -> None:
        """Those of a size of 1, in which a loop's first state often differs from the later ones."""
        for layout in self.output.input_source_to_sizes_strides.values():
            pairs = zip(layout["size"], layout["stride"], strict=True)
            layout["stride"] = [None if type(x) is int and x == 1 else step for x, step in pairs]

    def reader(self, sources: Iterable[str]) -> Callable[[dict[str, Any]], list[Any]]:
        return eval(f"lambda L: [{', '.join(sources)}]", self.names)

    def build_guards(self, without: Container[str]) -> DynamoGuards:
        """On all but these sources. Last, since whatever compares symbolic sizes adds to them."""
        kept = self.output.guards.inner
        for guard in [guard for guard in kept if guard.name in without]:
            kept.remove(guard)
        tracked = self.output.tracked_fakes
        if self.frame is call_frame.__code__:  # see `_ignore_bases`
            tracked[:] = [x for x in tracked if not x.source.name.endswith("._base")]
        return DynamoGuards(self.frame, self.output)


@contextlib.contextmanager
def tracing(frame: Callable[..., Any], local: dict[str, Any]) -> Iterator[Trace]:
    """local has the arguments of one of the two frames, by name. Nothing of the user's is run."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(convert_frame.compile_lock)
        if config.disable:
            raise Refusal("torch's compiler is disabled")
        for module, settings in ((config, _SETTINGS), (shapes_config, _SHAPE_SETTINGS)):
            known = {name: x for name, x in settings.items() if hasattr(module, name)}
            stack.enter_context(module.patch(known))  # type: ignore[attr-defined]
        stack.callback(_restore, utils.counters, copy.deepcopy(utils.counters))
        stack.callback(_tracing.clear)
        stack.enter_context(fake_shapes.corrected())
        stack.enter_context(utils.get_metrics_context())
        stack.enter_context(utils.dynamo_timed("attnfast"))
        yield _trace(frame.__code__, local)


def _restore(counters: Any, saved: Any) -> None:
    counters.clear()
    counters.update(saved)


def _with_function_modes() -> contextlib.AbstractContextManager[Any]:
    """Or the tracer would miss a default device. Older torches do so themselves."""
    wrapper = convert_frame.preserve_global_state(lambda: None)
    is_done = "torch_function_mode_stack_state_mgr" in wrapper.__code__.co_names
    return contextlib.nullcontext() if is_done else torch_function_mode_stack_state_mgr


def _trace(code: types.CodeType, local: dict[str, Any]) -> Trace:
    # Dynamo leaves names among a frame's globals, so each capture gets its own.
    frame = types.FunctionType(code, dict(globals()))
    random_state = random.getstate()
    try:
        with _with_function_modes():
            captured = convert_frame.fullgraph_capture(frame, tuple(local.values()))
    except exc.TorchDynamoException as error:
        if isinstance(cause := error.__cause__ or error.__context__, Refusal):
            raise cause from None
        said = str(error).strip().splitlines()[0]
        reason = f"Dynamo cannot follow it ({said})"
        if "data-dependent" in said.lower():
            reason = "it reads a tensor's values into Python, as `if tensor:` does"
        place = _place(getattr(error, "real_stack", None) or ())
        raise Refusal(reason, place) from None
    finally:
        if _tracing and _tracing[0].random_calls:  # Dynamo really made those calls
            random.setstate(random_state)
    (output,) = _tracing
    if (recorded := captured.backend_input) is None:
        raise Refusal("it computes nothing with tensors")
    graph = recorded.graph_module.graph
    erase_calls(graph, _WITHOUT_EFFECT)
    names = {**guards._get_closure_vars(), "G": frame.__globals__}
    replay = RewrittenFrame(
        captured.graph_capture_output.bytecode, frame.__globals__, recorded.backend_id
    )
    return Trace(graph, output, names, recorded.fake_mode, code, replay, recorded.example_inputs)


def erase_calls(graph: fx.Graph, functions: Container[Any]) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and node.target in functions and not node.users:
            graph.erase_node(node)


def _place(stack: Iterable[traceback.FrameSummary]) -> str | None:
    return place_in((frame.filename, frame.lineno) for frame in stack)


def as_python(size: Any) -> str:
    """An int, or an expression that may hold torch's own sympy functions."""
    return PythonPrinter().doprint(size)
