"""The translator's reader, on generated text of the size of Multi30k and of ten times that."""

import gzip
import random

import pytest
import torch

from attnfast.rnnsearch import read_parallel
from benchmarks.resident import extra_megabytes


@pytest.mark.parametrize("contender", ["fused"])
@pytest.mark.parametrize("pairs", [29_000, 290_000])
def test_parallel_files(enter, benchmark, contender, tmp_path, pairs):
    generator, path = random.Random(0), tmp_path / "text.gz"
    words = ["".join(generator.choices("abcdeéfghilmnoprstu", k=4)) for _ in range(5000)]
    text = "".join(" ".join(generator.choices(words, k=13)) + "\n" for _ in range(pairs))
    path.write_bytes(gzip.compress(text.encode(), 1))

    def run():
        assert len(read_parallel(path, path)) == pairs

    benchmark.extra_info["megabytes"] = extra_megabytes(run, torch.device("cpu"))
    enter(f"reading {pairs:,} pairs", run)
