"""The translator's figures."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attnfast.support.pictures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def loss_figure(training: Sequence[float], validation: Sequence[float]) -> "Figure":
    figure, axes = new_figure()
    for label, losses in (("training", training), ("validation", validation)):
        if losses:
            axes.plot(range(1, len(losses) + 1), losses, marker="o", label=label)
    axes.set(xlabel="Epoch", ylabel="Cross-entropy per token")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def bleu_figure(ranges: Mapping[str, float], curves: Mapping[str, Sequence[float]]) -> "Figure":
    """Draw each model's BLEU over ranges of length, given as label and midpoint."""
    figure, axes = new_figure()
    middles = list(ranges.values())
    lines = [
        axes.plot(middles, scores, marker=marker)[0]
        for scores, marker in zip(curves.values(), itertools.cycle("os^Dv"))
    ]
    if len(ranges) <= 10:
        axes.set_xticks(middles, list(ranges))
    axes.set(xlabel="Source length in words", ylabel="BLEU")
    axes.set_ylim(0, 5 + 1.05 * max(map(max, curves.values())))
    axes.grid(alpha=0.3)
    for label in axes.legend(lines, list(curves)).get_texts():
        label.set_parse_math(False)
    return figure


def heat_map(
    source: Sequence[str], target: Sequence[str], weights: Sequence[Sequence[float]]
) -> "Figure":
    """Draw source words across and target words down, white for weight 1 as in the paper."""
    cell = min(0.3, 30 / max(len(source), len(target)))  # inches
    figure, axes = new_figure(2.5 + cell * len(source), 1.5 + cell * len(target))
    image = axes.imshow(weights, cmap="gray", vmin=0, vmax=1, interpolation="none")
    # Dollar signs in a sentence are not formulas.
    style: dict[str, Any] = {"fontsize": min(10, 55 * cell), "parse_math": False}
    axes.xaxis.tick_top()
    axes.set_xticks(range(len(source)), map(_shorten, source), rotation=90, **style)
    axes.set_yticks(range(len(target)), map(_shorten, target), **style)
    figure.colorbar(image, label="Attention weight", shrink=0.6)
    return figure


def _shorten(word: str) -> str:
    return word if len(word) <= 20 else word[:19] + "\u2026"
