"""The host's side of attention: tiles, scratch tensors and launches."""

import functools
import math

import torch

from attnfast.triton_kernels import backward, factored, low_rank, scores, sums, tiles
from attnfast.triton_kernels.plan import Pointer, Tensors
from attnfast.triton_kernels.planner import Planner, ceil_div
from attnfast.triton_kernels.tiles import Tile

# Indices along one axis are 32-bit, with room for a tile past the end.
LONGEST_AXIS = 2**30


def _alignment(*sizes_and_strides: int) -> int:
    """8 elements allow 16-byte loads of every dtype. Triton checks the addresses itself."""
    return 8 if math.gcd(8, *sizes_and_strides) == 8 else 1


class AttentionPlanner(Planner):
    """Plans one kernel call on the current device. See docs/internals/architecture.md."""

    def __init__(
        self,
        sizes: tuple[int, ...],
        activation: str,
        slope: float,
        tensors: Tensors,
        programs_per_multiprocessor: int,
    ) -> None:
        if max(sizes[1:]) > LONGEST_AXIS:
            raise ValueError(f"n, m, H and Dv must be at most {LONGEST_AXIS}, got {sizes[1:]}")
        self.batch, self.queries, self.keys, self.width, self.value_width = sizes
        super().__init__(tensors)
        self.activation, self.slope, self.dtype = activation, float(slope), tensors["query"].dtype
        self.has_bias = "key_bias" in tensors
        self.features = tensors["key_features"].shape[3] if "key_features" in tensors else 0
        # A key term differs for every pair, so nothing can be factored out.
        self.factors = self.queries > tiles.MOST_BEAMS and not (self.has_bias or self.features)
        self.programs = programs_per_multiprocessor * (
            self.chip.multiprocessors if self.chip else 1
        )

    def scores(self) -> None:
        self._factor()
        self._score(0, self.batch * ceil_div(self.queries, self._scoring_tile().rows))

    def attend(self) -> None:
        tile = tiles.SUMS[(self.queries > 1) + (self.queries > tiles.MOST_BEAMS)]
        all_tiles = band = self.batch * ceil_div(self.queries, tile.rows)
        rows = self.batch * self.queries
        if self.factors and "weights" not in self.tensors:  # memory must then be linear in n + m
            band = min(band, max(1, tiles.BAND_SCORES // (tile.rows * self.keys)))
        self._scratch("scores", min(rows, band * tile.rows), self.keys)
        blocks = ceil_div(max(self.value_width, 1), tile.columns)
        splits, split_tiles = self._split_keys(band * blocks, tile)
        if splits > 1:
            self._scratch("partials", rows, splits, self.value_width)
            self._scratch("statistics", rows, splits, 2)
        strides = self._strides("value", "value_batch", "value_row")
        self._factor()
        for first in range(0, all_tiles, band):
            count = min(band, all_tiles - first)
            if self.factors:
                self._score(first, count)
            else:
                self._score(0, self.batch * ceil_div(self.queries, self._scoring_tile().rows))
            self._launch(
                sums.weighted_sum,
                tile,
                count * blocks * splits,
                scores=Pointer("scores", torch.float32),
                value=Pointer("value", self.dtype),
                dropout=Pointer("dropout", torch.float32),
                **self._results(),
                **strides,
                **self._band(first, tile),
                queries=self.queries,
                keys=self.keys,
                value_width=self.value_width,
                blocks=blocks,
                splits=splits,
                split_keys=split_tiles * tile.depth,
                ALIGN=_alignment(self.value_width, *strides.values()),
                QUERIES=tile.rows,
                KEYS=tile.depth,
                COLUMNS=tile.columns,
            )
        if splits > 1:
            self._merge(splits)

    def _results(self) -> dict[str, Pointer]:
        floats = {x: Pointer(x, torch.float32) for x in ("weights", "partials", "statistics")}
        return {"context": Pointer("context", self.dtype), **floats}

    def _band(self, first_tile: int, tile: Tile) -> dict[str, int]:
        batch, within = divmod(first_tile, ceil_div(self.queries, tile.rows))
        return {"first_tile": first_tile, "first_row": batch * self.queries + within * tile.rows}

    def _merge(self, splits: int) -> None:
        rows, tile = self.batch * self.queries, tiles.MERGE[splits <= 4]
        columns = max(self.value_width, self.keys if "weights" in self.tensors else 1)
        blocks = ceil_div(columns, tile.columns)
        self._launch(
            sums.merge,
            tile,
            ceil_div(rows, tile.rows) * blocks,
            scores=Pointer("scores", torch.float32),
            **self._results(),
            rows=rows,
            keys=self.keys,
            value_width=self.value_width,
            splits=splits,
            blocks=blocks,
            ALIGN=_alignment(self.value_width),
            ROWS=tile.rows,
            SPLITS=tile.depth,
            COLUMNS=tile.columns,
        )

    def scores_backward(self) -> None:
        if self.features:
            self._low_rank_backward()
            return
        grad_vector = parts = Pointer("grad_score_vector", torch.float32)
        tile = self._backward_tile(self.queries)
        if "grad_score_vector" in self.tensors and self.queries > tile.rows:
            parts = self._scratch(
                "parts", self.batch, ceil_div(self.queries, tile.rows), self.width
            )
        self._activation_backward("query", "key", parts)
        if parts is not grad_vector:
            self.plan.then(lambda x: torch.sum(x["parts"], 1, out=x["grad_score_vector"]))
        if "grad_key" in self.tensors:
            self._activation_backward("key", "query", Pointer("nothing", torch.float32))

    def attend_backward(self) -> None:
        weights, gradient = (Pointer(name, torch.float32) for name in ("weights", "grad_scores"))
        value_width = self.value_width if "grad_context" in self.tensors else 0
        strides = {
            **self._strides("value", "value_batch", "value_row"),
            **self._strides("grad_context", "context_batch", "context_row"),
        }
        tile = tiles.WEIGHTS_BACKWARD[self.queries > 1]
        self._launch(
            backward.weights_backward,
            tile,
            self.batch * ceil_div(self.queries, tile.rows) * ceil_div(self.keys, tile.columns),
            value=Pointer("value", self.dtype),
            grad_context=Pointer("grad_context", self.dtype),
            weights=weights,
            dropout=Pointer("dropout", torch.float32),
            grad_weights=Pointer("grad_weights", torch.float32),
            gradient=gradient,
            **strides,
            queries=self.queries,
            keys=self.keys,
            value_width=value_width,
            ALIGN=_alignment(value_width, *strides.values()),
            QUERIES=tile.rows,
            UNITS=tile.depth,
            KEYS=tile.columns,
        )
        rows = self.batch * self.queries
        tile = tiles.SOFTMAX_BACKWARD[self.queries > 1]
        self._launch(
            backward.softmax_backward,
            tile,
            ceil_div(rows, tile.rows),
            weights=weights,
            gradient=gradient,
            rows=rows,
            keys=self.keys,
            ROWS=tile.rows,
            KEYS=tile.columns,
        )
        self.scores_backward()

    def _scoring_tile(self) -> Tile:
        if self.factors or self.features:
            return tiles.MANY if self.factors else tiles.LOW_RANK
        return (tiles.STEP if self.queries == 1 else tiles.BEAMS)[self.width > tiles.NARROW]

    def _score(self, first_tile: int, query_tiles: int) -> None:
        tile = self._scoring_tile()
        strides = {
            **self._strides("query", "query_batch", "query_row"),
            **self._strides("key", "key_batch", "key_row"),
            **self._strides("score_vector", "vector_batch"),
            **self._strides("key_bias", "bias_batch", "bias_query", "bias_key"),
        }
        self._launch(
            scores.score,
            tile,
            query_tiles * ceil_div(self.keys, tile.depth),
            query=Pointer("query", self.dtype),
            key=Pointer("key", self.dtype),
            score_vector=Pointer("score_vector", torch.float32),
            bias=Pointer("key_bias", self.dtype),
            **self._low_rank_arguments(),
            records=Pointer("records", torch.float32),
            live=Pointer("live", torch.bool),
            mask=Pointer("mask", torch.bool),
            scores=Pointer("scores", torch.float32),
            **strides,
            **self._strides("live", "live_batch"),
            **self._strides("mask", "mask_batch", "mask_query", "mask_key"),
            **self._band(first_tile, tile),
            queries=self.queries,
            keys=self.keys,
            width=self.width,
            slope=self.slope,
            ACTIVATION=self.activation,
            FACTORED=self.factors,
            BIAS=self.has_bias,
            LOW_RANK=self.features > 0,
            ALIGN=_alignment(self.width, *strides.values()),
            QUERIES=tile.rows,
            KEYS=tile.depth,
            UNITS=tile.columns,
        )

    def _split_keys(self, programs: int, tile: Tile) -> tuple[int, int]:
        """The splits, and the tiles in each, where so many programs would take all the keys."""
        key_tiles = ceil_div(self.keys, tile.depth)
        for_accuracy = min(ceil_div(key_tiles, tiles.LONGEST_RUN), tiles.MOST_SPLITS_FOR_THAT)
        split_tiles = ceil_div(key_tiles, max(for_accuracy, self.programs // programs, 1))
        return ceil_div(key_tiles, split_tiles), split_tiles

    def _low_rank_arguments(self) -> dict[str, object]:
        return {
            "features": Pointer("key_features", self.dtype),
            "projection": Pointer("key_projection", self.dtype),
            **self._strides("key_features", "features_batch", "features_query", "features_key"),
            **self._strides("key_projection", "projection_row"),
            "count": self.features,
        }

    def _low_rank_backward(self) -> None:
        tile, queries = tiles.LOW_RANK, self.queries
        splits, split_tiles = self._split_keys(self.batch, tile)
        shares = self._scratch(
            "shares", self.batch, splits, queries + 1 + self.features, self.width
        )
        feature_sums = Pointer("grad_key_features", torch.float32)
        if self.dtype != torch.float32:
            feature_sums = self._scratch("feature_sums", *self.tensors["grad_key_features"].shape)
        self.plan.then(lambda x: (x["shares"].zero_(), x[feature_sums.name].zero_()))
        strides = {
            **self._strides("query", "query_batch", "query_row"),
            **self._strides("key", "key_batch", "key_row"),
            **self._strides("score_vector", "vector_batch"),
        }
        alignment = _alignment(self.width, *strides.values())
        self._launch(
            low_rank.low_rank_backward,
            tile,
            self.batch * splits,
            query=Pointer("query", self.dtype),
            key=Pointer("key", self.dtype),
            score_vector=Pointer("score_vector", torch.float32),
            **self._low_rank_arguments(),
            grad_scores=Pointer("grad_scores", torch.float32),
            key_sums=Pointer("key_sums", torch.float32),
            feature_sums=feature_sums,
            shares=shares,
            **strides,
            queries=queries,
            keys=self.keys,
            width=self.width,
            splits=splits,
            split_tiles=split_tiles,
            slope=self.slope,
            ACTIVATION=self.activation,
            ALIGN=alignment,
            KEYS=tile.depth,
            # Unaligned rows take an address for each element, and a whole tile of those spills.
            UNITS=tile.columns if alignment > 1 else tile.columns // 2,
        )
        self.plan.then(functools.partial(_add_up_shares, queries=queries))

    def _factor(self) -> None:
        if not self.factors:
            return
        tile = tiles.FACTOR
        all_tiles = ceil_div(self.queries, tile.rows) + ceil_div(self.keys, tile.rows)
        chunks = ceil_div(self.width, tile.columns)
        records = self._scratch("records", self.batch, all_tiles, chunks, factored.RECORD.value)
        strides = {
            **self._strides("query", "query_batch", "query_row"),
            **self._strides("key", "key_batch", "key_row"),
        }
        self._launch(
            factored.factor,
            tile,
            self.batch * all_tiles * ceil_div(chunks, tile.depth),
            query=Pointer("query", self.dtype),
            key=Pointer("key", self.dtype),
            score_vector=Pointer("score_vector", torch.float32),
            live=Pointer("live", torch.bool),
            records=records,
            **strides,
            **self._strides("score_vector", "vector_batch"),
            **self._strides("live", "live_batch"),
            queries=self.queries,
            keys=self.keys,
            width=self.width,
            ACTIVATION=self.activation,
            ALIGN=_alignment(self.width, *strides.values()),
            CHUNKS=tile.depth,
        )

    def _backward_tile(self, rows: int) -> Tile:
        return tiles.ACTIVATION_BACKWARD[rows > 2 and not self.has_bias]

    def _activation_backward(self, own: str, other: str, grad_score_vector: Pointer) -> None:
        owns, others = self.tensors[own].shape[1], self.tensors[other].shape[1]
        tile = self._backward_tile(owns)
        strides = {
            **self._strides(own, "own_batch", "own_row"),
            **self._strides(other, "other_batch", "other_row"),
            **self._strides("score_vector", "vector_batch"),
            **self._strides("key_bias", "bias_batch", "bias_own", "bias_other"),
        }
        self._launch(
            backward.activation_backward,
            tile,
            self.batch * ceil_div(owns, tile.rows) * ceil_div(self.width, tile.columns),
            own=Pointer(own, self.dtype),
            other=Pointer(other, self.dtype),
            score_vector=Pointer("score_vector", torch.float32),
            bias=Pointer("key_bias", self.dtype),
            grad_scores=Pointer("grad_scores", torch.float32),
            grad_own=Pointer(f"grad_{own}", self.dtype),
            grad_score_vector=grad_score_vector,
            grad_bias=Pointer("grad_key_bias", self.dtype),
            **strides,
            scores_own=self.keys if own == "query" else 1,
            scores_other=1 if own == "query" else self.keys,
            owns=owns,
            others=others,
            width=self.width,
            slope=self.slope,
            ACTIVATION=self.activation,
            BIAS=self.has_bias,
            ALIGN=_alignment(self.width, *strides.values()),
            OWNS=tile.rows,
            OTHERS=tile.depth,
            UNITS=tile.columns,
        )


def _add_up_shares(tensors: Tensors, queries: int) -> None:
    by_row = tensors["shares"].sum(1)
    tensors["grad_query"].copy_(by_row[:, :queries].view_as(tensors["grad_query"]))
    tensors["grad_score_vector"].copy_(by_row[:, queries])
    tensors["grad_key_projection"].copy_(by_row[:, queries + 1 :].sum(0).T)
    if "feature_sums" in tensors:
        tensors["grad_key_features"].copy_(
            tensors["feature_sums"].view_as(tensors["grad_key_features"])
        )
