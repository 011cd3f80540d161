"""Each example runs for a few steps, on the fused kernels."""

import re

import pytest
import torch

import attnfast
from examples import (
    caption_maps,
    convex_hull,
    export_recogniser,
    pointer_tours,
    profile_decoder,
    sort_sets,
    speech_with_lm,
    transformer_scores,
)
from tests.engine.common import native_steps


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


@pytest.mark.parametrize("changed", [[], ["--changed"]])
def test_the_profile_that_the_manual_walks_through(cpu, capsys, brief_profiles, changed):
    profile_decoder.main(["--lengths", "200", *changed])
    shown = " ".join(capsys.readouterr().out.split())
    assert ("profile_decoder.py:25: Speller.step runs as written" in shown) != bool(changed)
    assert ("score: scores (profile_decoder.py:24)" in shown) == bool(changed)
    assert "profile_decoder.py:23: of_frames gets the same input" in shown


def test_sort_sets(cpu, capsys):
    sort_sets.main(["--steps", "5"])
    unchanged = re.findall(r"([\d.]+)% unchanged", capsys.readouterr().out)
    assert len(unchanged) == 2 and min(map(float, unchanged)) > 99


def test_transformer_scores(cpu, capsys):
    transformer_scores.main(["--steps", "2", "--seeds", "1"])
    assert len(re.findall(r"^ +(?:16|128) .*%$", capsys.readouterr().out, re.MULTILINE)) == 6


def plain_search(
    model, one, start, end, max_length, beam, n_best=1, length_penalty=1, log_softmax=True
):
    """(score, tokens, outputs) of one input's best, with a call of the step for each hypothesis."""
    output = getattr(model, "output", lambda x: x)
    living, finished = [(0.0, [start], model.first_state(one[None]), [])], []
    for length in range(max_length + 1):
        candidates = []
        for total, tokens, state, outputs in living:
            features, state, *own = model.step(torch.tensor(tokens[-1:]), state)
            scores = output(features)[0].log_softmax(-1) if log_softmax else output(features)[0]
            for token, score in enumerate(scores.tolist()):
                if score > -torch.inf and (token == end or length < max_length):
                    candidates.append((total + score, [*tokens, token], state, outputs + own))
        taken = sorted(candidates, key=lambda x: -x[0])[: beam - len(finished)]
        living = [x for x in taken if x[1][-1] != end]
        for total, tokens, _, outputs in taken:
            if tokens[-1] == end:
                finished.append((total / (length + 1) ** length_penalty, tokens[1:-1], outputs))
    return sorted(finished, key=lambda x: -x[0])[:n_best]


INPUTS = {
    caption_maps: lambda: caption_maps.pictures(4)[0],
    speech_with_lm: lambda: speech_with_lm.spoken(speech_with_lm.SPELLINGS[:4]),
    pointer_tours: lambda: torch.rand(3, pointer_tours.CITIES, 2),
}


@pytest.mark.parametrize("example", INPUTS, ids=lambda x: x.__name__)
def test_a_search_equals_one_in_plain_python(cpu, request, example):
    model, inputs = example.train(20), INPUTS[example]()
    model.weight = 0.5  # of the language model, where there is one
    with torch.no_grad():
        expected = [plain_search(model, one, **example.SEARCH) for one in inputs]
    as_written = model.search(inputs)
    request.getfixturevalue("captures_at_once")
    for actual in (as_written, model.search(inputs)):
        for own, other in zip(actual, expected, strict=True):
            assert [x.tokens for x in own] == [tokens for _, tokens, _ in other]
            assert [x.score for x in own] == pytest.approx([x[0] for x in other], abs=1e-4)
            torch.testing.assert_close(
                own[0].outputs, torch.cat(other[0][2]) if other[0][2] else None
            )
    assert native_steps(cpu) > 1


@pytest.mark.parametrize(
    ("example", "line", "count"),
    [
        (caption_maps, "coloured:", 3),
        (speech_with_lm, "% of the words right", 3),
        (pointer_tours, "mean length", 2),
    ],
)
def test_a_search_prints_its_results(cpu, capsys, example, line, count):
    example.main(["--steps", "2"])
    assert capsys.readouterr().out.count(line) == count


def test_an_exported_recogniser_hears_what_the_model_does(tmp_path, capsys):
    export_recogniser.main(["--steps", "20", "--file", str(tmp_path / "digits.safetensors")])
    assert "100% as in torch" in capsys.readouterr().out
    assert attnfast.load(tmp_path / "digits.safetensors")
