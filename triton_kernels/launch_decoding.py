"""Launches of products, cells and the search. csrc/cpu/decoding/call.h lists their operands."""

import math
import struct
from typing import Any

import numpy as np
import torch

from attnfast.triton_kernels import bookkeeping, copies, products, ranking, sampling, tiles
from attnfast.triton_kernels.plan import Pointer, Tensors
from attnfast.triton_kernels.planner import Planner, ceil_div
from attnfast.triton_kernels.tiles import Tile

_INPUTS = ("input", "input_2", "input_3")
_FLOAT32 = np.finfo(np.float32)


def _bits_of(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _pointers(dtype: torch.dtype, *names: str) -> dict[str, Pointer]:
    return {name: Pointer(name, dtype) for name in names}


def _alignment(dtype: torch.dtype, *sizes: int) -> int:
    """The elements of a 16-byte load, if all these allow one."""
    wide = max(16 // dtype.itemsize, 1)
    return wide if math.gcd(wide, *sizes) == wide else 1


def _tile_of_slots(*counts: int) -> Tile:
    return tiles.ADVANCE[max(counts) > tiles.ADVANCE[0].rows]


class DecodingCall(Planner):
    """options are a backend's `Options`. A function follows a product, a factor a lookup."""

    def __init__(self, tensors: Tensors, options: Any, function: str, factor: float) -> None:
        super().__init__(tensors)
        self.options, self.function, self.factor = options, function, factor

    def linear(self) -> None:
        self._product("output", self.function)

    linear_with_next = linear

    def maxout(self) -> None:
        self._product("maxima", "maxout")

    def cell(self) -> None:
        (rows, units), dtype = self.tensors["hidden"].shape, self.tensors["hidden"].dtype
        tile, matrices = tiles.PRODUCT[rows > 1], ("hidden", "hidden_weight")
        multiplied = self._rows_of(*matrices)
        self._launch(
            products.cell,
            tile,
            ceil_div(rows, tile.rows) * ceil_div(4 * units, tile.columns),
            **self._factors(tile, units, *multiplied.values()),
            **_pointers(dtype, *matrices, "hidden_bias", "cell", "new_hidden", "new_cell"),
            **multiplied,
            **self._rows_of("cell", "new_hidden", "new_cell"),
            units=units,
            GATES=4 if "cell" in self.tensors else 3,
            OUTPUTS=tile.columns,
        )

    def embed(self) -> None:
        table, tile = self.tensors["table"], tiles.COPY
        self._launch(
            copies.embed,
            tile,
            self.tensors["picks"].numel() * ceil_div(table.shape[1], tile.columns),
            **_pointers(table.dtype, "table", "picks", "picked"),
            **self._rows_of("table"),
            table_rows=len(table),
            width=table.shape[1],
            factor=self.factor,
            COLUMNS=tile.columns,
        )

    def refresh(self) -> None:
        copy, tile = self.tensors["copy"], tiles.COPY
        self._launch(
            copies.refresh,
            tile,
            ceil_div(copy.numel(), tile.columns),
            **_pointers(copy.dtype, "source", "copy", "stale"),
            length=copy.numel(),
            ALIGN=_alignment(copy.dtype, copy.numel()),
            COLUMNS=tile.columns,
        )

    def top_tokens(self) -> None:
        batch, beams, choices = self.tensors["top_scores"].shape
        end_count, logits = len(self.tensors["ends"]), self.tensors.get("logits")
        common = {
            "mask": Pointer("allowed", torch.bool),
            "ends": Pointer("ends", torch.int64),
            **self._strides("allowed", "mask_batch", "mask_beam"),
            "beams": beams,
            "vocabulary": len(self.tensors["weight"]) if logits is None else logits.shape[1],
            "count": choices - end_count,
            "end_count": end_count,
        }
        own = {
            **_pointers(torch.float32, "logits", "top_scores", "top_tokens"),
            **self._rows_of("logits"),
            "normalises": int(self.options.log_softmax or self.function == "log_softmax"),
            "SLOTS": _tile_of_slots(choices - end_count, end_count).rows,
        }
        if self.options.temperature:
            self._draw(batch * beams, common | own)
        else:
            self._rank(batch * beams, common, own)

    def advance(self) -> None:
        tensors, options = self.tensors, self.options
        (batch, stepped, count), width = tensors["choice_scores"].shape, tensors["totals"].shape[1]
        end_count, n_best = len(tensors["ends"]), tensors["best_scores"].shape[1]
        tile, moved = _tile_of_slots(width, end_count, n_best), dict[str, object]()
        for at in range(tiles.MOST_MOVED):
            moved |= _pointers(torch.int32, f"source_{at}", f"target_{at}")
            moved[f"words_{at}"] = self._width_of(f"target_{at}")
        arrays = bookkeeping.advance.arg_names
        self._launch(
            bookkeeping.advance,
            tile,
            batch,
            **_pointers(torch.int64, *arrays[: arrays.index("source_0")]),
            **moved,
            **self._strides("totals", "slots_row"),
            length_penalty=_bits_of(options.length_penalty),
            width=width,
            stepped=stepped,
            count=count,
            end_count=end_count,
            n_best=n_best,
            room=len(tensors["trail"]) if "trail" in tensors else 1,
            min_length=options.min_length,
            log_softmax=int(options.log_softmax),
            SAMPLES=options.temperature > 0,
            SLOTS=tile.rows,
            WORDS=tile.columns,
        )

    def _product(self, result: str, activation: str) -> None:
        output = self.tensors[result]
        rows, units = output.shape
        tile = tiles.PRODUCT[(rows > 1) + (rows > tiles.MOST_ROWS)]
        self._launch(
            products.linear,
            tile,
            ceil_div(rows, tile.rows) * ceil_div(len(self.tensors["weight"]), tile.columns),
            **self._factors(tile),
            output=Pointer(result, output.dtype),
            stale=Pointer("stale", torch.int32),
            output_row=output.stride(0),
            units=units,
            ACTIVATION=activation,
            OUTPUTS=tile.columns,
        )

    def _rank(self, rows: int, common: dict[str, Any], own: dict[str, Any]) -> None:
        tile, is_fused = tiles.SHORTLIST, "weight" in self.tensors
        count = ceil_div(common["vocabulary"], tile.columns)
        between = _pointers(torch.float32, "statistics", "end_logits")
        between["keys"] = Pointer("keys", torch.int64)
        if is_fused:
            self._scratch("statistics", rows, count, 2)
            self._scratch("keys", rows, count, common["count"], dtype=torch.int64)
            self._scratch("end_logits", rows, common["end_count"])
            given = self._factors(tile) | common | between
            self._launch(ranking.shortlist, tile, count, **given, TOKENS=tile.columns)
        self._launch(
            ranking.top_tokens,
            tiles.RANK,
            rows,
            **common | own | between,
            tiles=count,
            has_dead_ends=int(self.function != "log_softmax"),
            SHORTLISTED=is_fused,
            TOKENS=tiles.RANK.columns,
        )

    def _draw(self, rows: int, given: dict[str, Any]) -> None:
        options, vocabulary = self.options, given["vocabulary"]
        scale = min(1 / options.temperature, float(_FLOAT32.max))
        self._launch(
            sampling.draw_tokens,
            tiles.DRAW,
            rows,
            **given,
            **_pointers(torch.int64, "seeds", "step_counters"),
            scores=self._scratch("scores", rows, vocabulary),
            top_p=_bits_of(options.top_p),
            min_length=options.min_length,
            top_k=options.top_k if options.top_k < vocabulary else 0,
            scale=scale if scale >= float(_FLOAT32.tiny) else 0.0,
            unit=2.0 ** (62 - vocabulary.bit_length()),
            TOKENS=tiles.DRAW.columns,
        )

    def _factors(self, tile: Tile, *other_sizes: int) -> dict[str, object]:
        """The arguments that every product has."""
        dtype = self.tensors["weight"].dtype
        sizes = self._rows_of(*_INPUTS, "weight") | {
            f"{x}_width": self._width_of(x) for x in _INPUTS
        }
        alignment = _alignment(dtype, *sizes.values(), *other_sizes)
        return {
            **_pointers(dtype, *_INPUTS, "weight", "bias"),
            **sizes,
            "rows": len(self.tensors["input"]),
            "ALIGN": alignment,
            "ROWS": tile.rows,
            # Unaligned rows take an address for each element, and a whole tile of those spills.
            "DEPTH": tile.depth if alignment > 1 else tile.depth // 2,
            "STAGES": tile.stages if alignment > 1 else 1,
        }

    def _rows_of(self, *names: str) -> dict[str, int]:
        """The strides of matrices. That of a single row means nothing, and may be odd."""
        present = {name: x for name in names if len(x := self.tensors.get(name, ())) > 1}
        return {f"{x}_row": self.tensors[x].stride(0) if x in present else 0 for x in names}

    def _width_of(self, name: str) -> int:
        return self.tensors[name].shape[1] if name in self.tensors else 0
