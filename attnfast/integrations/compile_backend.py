"""The backend of `torch.compile(model, backend="attnfast")`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch._inductor
from torch import fx

from attnfast.integrations.fusion.rewrite import fuse


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Fuse the additive scores in graph, then compile it as the default backend would."""
    fuse(graph)
    settings = {**torch._inductor.list_mode_options(mode or "default"), **(options or {})}
    return torch._inductor.compile(graph, list(example_inputs), settings)
