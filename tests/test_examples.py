"""Each example runs for a few steps, on the fused kernels."""

import re

import torch

from examples import convex_hull, sort_sets, transformer_scores


def test_convex_hull(cpu, tmp_path, capsys):
    convex_hull.main(["--steps", "5", "--picture", str(tmp_path / "hull.png")])
    assert re.findall(r"(\d+) points: [\d.]+%", capsys.readouterr().out) == ["5", "6", "7", "10"]
    assert (tmp_path / "hull.png").read_bytes().startswith(b"\x89PNG")


def test_the_true_hulls_close_and_keep_every_point_on_their_left():
    points = torch.rand(50, 8, 2)
    for cloud, hull in zip(points, convex_hull.hulls(points), strict=True):
        corners = cloud[hull[hull >= 0]]
        edges, rays = corners.diff(dim=0)[:, None], cloud - corners[:-1, None]
        assert len(corners) > 3 and torch.equal(corners[0], corners[-1])
        assert (edges[..., 0] * rays[..., 1] >= edges[..., 1] * rays[..., 0]).all()


def test_sort_sets(cpu, capsys):
    sort_sets.main(["--steps", "5"])
    unchanged = re.findall(r"([\d.]+)% unchanged", capsys.readouterr().out)
    assert len(unchanged) == 2 and min(map(float, unchanged)) > 99


def test_transformer_scores(cpu, capsys):
    transformer_scores.main(["--steps", "2", "--seeds", "1"])
    assert len(re.findall(r"^ +(?:16|128) .*%$", capsys.readouterr().out, re.MULTILINE)) == 6
