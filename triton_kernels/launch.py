"""The host's side: tiles, scratch tensors and launches. Nothing here waits for the device."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from attnfast.triton_kernels import backward, factored, forward, low_rank, tiles
from attnfast.triton_kernels.primitives import INTERPRETED
from attnfast.triton_kernels.tiles import Tile

# Indices along one axis are 32-bit, with room for a tile past the end.
LONGEST_AXIS = 2**30


@functools.cache
def _settings(driver: Any, device: torch.device, threads: int) -> tuple[int, dict[str, int]]:
    """The most programs that a grid may have, and the compiler's options."""
    target = driver.get_current_target()
    # One stage: a load that the compiler moved to an earlier turn could pass a barrier.
    options = {"num_warps": threads // target.warp_size, "num_stages": 1}
    if target.backend == "hip":
        return (2**32 - 1) // threads, options  # ROCm counts a grid's threads in 32 bits
    # Left to itself, ptxas spills a few registers to fit more programs on a multiprocessor.
    return 2**31 - 1, options | {"maxnreg": 255}


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _alignment(*sizes_and_strides: int) -> int:
    """8 elements allow 16-byte loads of every dtype. Triton checks the addresses itself."""
    return 8 if math.gcd(8, *sizes_and_strides) == 8 else 1


class Call:
    """One call of the kernel contract in docs/architecture.md, on the current device."""

    def __init__(
        self, sizes: tuple[int, ...], activation: str, slope: float, tensors: dict[str, Tensor]
    ) -> None:
        if max(sizes[1:]) > LONGEST_AXIS:
            raise ValueError(f"n, m, H and Dv must be at most {LONGEST_AXIS}, got {sizes[1:]}")
        self.batch, self.queries, self.keys, self.width, self.value_width = sizes
        self.activation, self.slope, self.tensors = activation, float(slope), tensors
        self.device, self.dtype = tensors["query"].device, tensors["query"].dtype
        self.has_bias = "key_bias" in tensors
        self.features = tensors["key_features"].shape[3] if "key_features" in tensors else 0

    def scores(self) -> None:
        self._attend(self.tensors["scores"], softmax=False)

    def attend(self) -> None:
        weights = self._get("weights", torch.float32)
        # `merge` turns scores into weights in place, unless these are too narrow to hold them.
        scores = weights if weights.dtype == torch.float32 else self._scratch(weights.numel())
        partials, statistics, splits = self._attend(scores, softmax=True)
        rows = self.batch * self.queries
        tile = tiles.MERGE[splits <= 4]
        blocks = _ceil_div(max(self.value_width, weights.shape[-1], 1), tile.columns)
        self._launch(
            forward.merge,
            tile,
            _ceil_div(rows, tile.rows) * blocks,
            partials=partials,
            statistics=statistics,
            scores=scores,
            context=self.tensors["context"],
            weights=weights,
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
        grad_vector = parts = self._get("grad_score_vector", torch.float32)
        tile = self._backward_tile(self.queries)
        if "grad_score_vector" in self.tensors and self.queries > tile.rows:
            parts = self._scratch(self.batch, _ceil_div(self.queries, tile.rows), self.width)
        self._activation_backward("query", "key", parts)
        if parts is not grad_vector:
            torch.sum(parts, 1, dtype=torch.float32, out=grad_vector)
        if "grad_key" in self.tensors:
            self._activation_backward("key", "query", self._null(torch.float32))

    def attend_backward(self) -> None:
        weights, gradient = self.tensors["weights"], self.tensors["grad_scores"]
        value_width = self.value_width if "grad_context" in self.tensors else 0
        strides = {
            **self._strides("value", "value_batch", "value_row"),
            **self._strides("grad_context", "context_batch", "context_row"),
        }
        tile = tiles.WEIGHTS_BACKWARD[self.queries > 1]
        self._launch(
            backward.weights_backward,
            tile,
            self.batch * _ceil_div(self.queries, tile.rows) * _ceil_div(self.keys, tile.columns),
            value=self.tensors["value"],
            grad_context=self._get("grad_context", self.dtype),
            weights=weights,
            dropout=self._get("dropout", torch.float32),
            grad_weights=self._get("grad_weights", torch.float32),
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
            _ceil_div(rows, tile.rows),
            weights=weights,
            gradient=gradient,
            rows=rows,
            keys=self.keys,
            ROWS=tile.rows,
            KEYS=tile.columns,
        )
        self.scores_backward()

    def _attend(self, scores: Tensor, softmax: bool) -> tuple[Tensor, Tensor, int]:
        # A key term differs for every pair, so nothing can be factored out.
        many = self.queries > tiles.FEW[-1].rows and not (self.has_bias or self.features)
        few = next((tile for tile in tiles.FEW if tile.rows >= self.queries), tiles.FEW[-1])
        strides = {
            **self._strides("query", "query_batch", "query_row"),
            **self._strides("key", "key_batch", "key_row"),
            **self._strides("value", "value_batch", "value_row"),
            **self._strides("score_vector", "vector_batch"),
            **self._strides("key_bias", "bias_batch", "bias_query", "bias_key"),
        }
        alignment = _alignment(self.width, self.value_width, *strides.values())
        tile = tiles.MANY if many else few
        if self.features:
            tile = tiles.LOW_RANK
        elif many and alignment == 1:
            tile = tiles.MANY_UNALIGNED[self.dtype.itemsize]
        elif self.has_bias and alignment == 1 and tile is tiles.FEW[-1]:
            tile = tiles.BIASED_UNALIGNED
        query_tiles = self.batch * _ceil_div(self.queries, tile.rows)
        splits, split_tiles = self._split_keys(query_tiles, tile)

        partials = statistics = self._null(torch.float32)
        if softmax:
            partials = self._scratch(self.batch, self.queries, splits, self.value_width)
            statistics = self._scratch(self.batch, self.queries, splits, 2)
        self._launch(
            forward.attend,
            tile,
            query_tiles * splits,
            query=self.tensors["query"],
            key=self.tensors["key"],
            value=self._get("value", self.dtype),
            score_vector=self.tensors["score_vector"],
            bias=self._get("key_bias", self.dtype),
            **self._low_rank_arguments(),
            records=self._factor() if many else self._null(torch.float32),
            live=self._get("live", torch.bool),
            mask=self._get("mask", torch.bool),
            dropout=self._get("dropout", torch.float32),
            scores=scores,
            partials=partials,
            statistics=statistics,
            **strides,
            **self._strides("live", "live_batch"),
            **self._strides("mask", "mask_batch", "mask_query", "mask_key"),
            queries=self.queries,
            keys=self.keys,
            width=self.width,
            value_width=self.value_width,
            splits=splits,
            split_tiles=split_tiles,
            slope=self.slope,
            ACTIVATION=self.activation,
            FACTORED=many,
            BIAS=self.has_bias,
            LOW_RANK=self.features > 0,
            ALIGN=alignment,
            QUERIES=tile.rows,
            KEYS=tile.depth,
            UNITS=tile.columns,
        )
        return partials, statistics, splits

    def _split_keys(self, programs: int, tile: Tile) -> tuple[int, int]:
        """The splits, and the tiles in each, where so many programs would take all the keys."""
        key_tiles = _ceil_div(self.keys, tile.depth)
        for_accuracy = min(_ceil_div(key_tiles, tiles.LONGEST_RUN), tiles.MOST_SPLITS_FOR_THAT)
        split_tiles = _ceil_div(key_tiles, max(for_accuracy, _ceil_div(tiles.PROGRAMS, programs)))
        return _ceil_div(key_tiles, split_tiles), split_tiles

    def _low_rank_arguments(self) -> dict[str, object]:
        return {
            "features": self._get("key_features", self.dtype),
            "projection": self._get("key_projection", self.dtype),
            **self._strides("key_features", "features_batch", "features_query", "features_key"),
            **self._strides("key_projection", "projection_row"),
            "count": self.features,
        }

    def _low_rank_backward(self) -> None:
        tile, tensors, queries = tiles.LOW_RANK, self.tensors, self.queries
        splits, split_tiles = self._split_keys(self.batch, tile)
        shares = self._scratch(self.batch, splits, queries + 1 + self.features, self.width).zero_()
        feature_sums = grad_features = tensors["grad_key_features"]
        if self.dtype != torch.float32:
            feature_sums = self._scratch(*grad_features.shape)
        strides = {
            **self._strides("query", "query_batch", "query_row"),
            **self._strides("key", "key_batch", "key_row"),
            **self._strides("score_vector", "vector_batch"),
        }
        self._launch(
            low_rank.low_rank_backward,
            tile,
            self.batch * splits,
            query=tensors["query"],
            key=tensors["key"],
            score_vector=tensors["score_vector"],
            **self._low_rank_arguments(),
            grad_scores=tensors["grad_scores"],
            key_sums=self._get("key_sums", torch.float32),
            feature_sums=feature_sums.zero_(),
            shares=shares,
            **strides,
            queries=queries,
            keys=self.keys,
            width=self.width,
            splits=splits,
            split_tiles=split_tiles,
            slope=self.slope,
            ACTIVATION=self.activation,
            ALIGN=_alignment(self.width, *strides.values()),
            KEYS=tile.depth,
            UNITS=tile.columns,
        )
        by_row = shares.sum(1)
        tensors["grad_query"].copy_(by_row[:, :queries])
        tensors["grad_score_vector"].copy_(by_row[:, queries])
        tensors["grad_key_projection"].copy_(by_row[:, queries + 1 :].sum(0).T)
        if feature_sums is not grad_features:
            grad_features.copy_(feature_sums)

    def _factor(self) -> Tensor:
        tile = tiles.FACTOR
        all_tiles = _ceil_div(self.queries, tile.rows) + _ceil_div(self.keys, tile.rows)
        chunks = _ceil_div(self.width, tile.columns)
        records = self._scratch(self.batch, all_tiles, chunks, factored.RECORD.value)
        strides = {
            **self._strides("query", "query_batch", "query_row"),
            **self._strides("key", "key_batch", "key_row"),
        }
        self._launch(
            factored.factor,
            tile,
            self.batch * all_tiles * _ceil_div(chunks, tile.depth),
            query=self.tensors["query"],
            key=self.tensors["key"],
            score_vector=self.tensors["score_vector"],
            live=self._get("live", torch.bool),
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
        return records

    def _backward_tile(self, rows: int) -> Tile:
        return tiles.ACTIVATION_BACKWARD[rows > 2 and not self.has_bias]

    def _activation_backward(self, own: str, other: str, grad_score_vector: Tensor) -> None:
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
            self.batch * _ceil_div(owns, tile.rows) * _ceil_div(self.width, tile.columns),
            own=self.tensors[own],
            other=self.tensors[other],
            score_vector=self.tensors["score_vector"],
            bias=self._get("key_bias", self.dtype),
            grad_scores=self.tensors["grad_scores"],
            grad_own=self.tensors[f"grad_{own}"],
            grad_score_vector=grad_score_vector,
            grad_bias=self._get("grad_key_bias", self.dtype),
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

    def _launch(self, kernel: Any, tile: Tile, programs: int, /, **arguments: object) -> None:
        if INTERPRETED:
            kernel[(programs,)](**arguments)
            return
        most, options = _settings(triton.runtime.driver.active, self.device, tile.threads)
        if programs > most:
            raise ValueError(
                f"a batch of {self.batch} needs {programs} programs at these sizes, and a GPU "
                f"launches at most {most}; split the batch"
            )
        kernel[(programs,)](**arguments, **options)

    def _get(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = self.tensors.get(name)
        return self._null(dtype) if tensor is None else tensor

    def _strides(self, name: str, *parameters: str) -> dict[str, int]:
        """The tensor's first strides, under the names of a kernel's parameters."""
        tensor = self.tensors.get(name)
        strides = (0,) * len(parameters) if tensor is None else tensor.stride()
        return dict(zip(parameters, strides, strict=False))

    def _null(self, dtype: torch.dtype) -> Tensor:
        return _null(self.device, dtype)

    def _scratch(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)


@functools.cache
def _null(device: torch.device, dtype: torch.dtype) -> Tensor:
    """An empty tensor, whose pointer is null."""
    return torch.empty(0, dtype=dtype, device=device)
