"""The backend of `torch.compile(model, backend="attnfast")`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from attnfast.core import torch_internals


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """Fuse the additive scores in graph, then compile it as the default backend would."""
    try:
        from attnfast.capture.attention.rewrite import fuse
    except (AttributeError, ImportError) as error:
        torch_internals.warn_once(repr(error), "nothing is fused")
    else:
        fuse(graph)
    return torch_internals.compile_by_default(graph, inputs, mode, options or {})
