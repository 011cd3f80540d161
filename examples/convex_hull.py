"""A Pointer Network (Vinyals, Fortunato and Jaitly, 2015) finds convex hulls.

It points at the hull's corners counter-clockwise, from the leftmost point back to that point.
"""

import argparse

import torch
from torch import Tensor, nn

import attnfast


def hulls(points: Tensor) -> Tensor:
    """Gift wrapping: (B, m, 2) -> (B, m + 1) positions, with -1 after the hull has closed."""
    rows = torch.arange(len(points))
    start = current = points[..., 0].argmin(1)
    heading = torch.tensor([0.0, -1.0]).expand(len(points), 2)
    corners, closed = [start], torch.zeros(len(points), dtype=torch.bool)
    for _ in range(points.shape[1]):
        rays = nn.functional.normalize((points - points[rows, current, None]).double(), dim=-1)
        straightness = (rays * heading[:, None]).sum(-1).scatter(1, current[:, None], -2.0)
        current = straightness.argmax(1)
        heading = rays[rows, current]
        corners.append(current.masked_fill(closed, -1))
        closed = closed | (current == start)
    return torch.stack(corners, 1)


class PointerNetwork(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.encoder = nn.LSTM(width, width, batch_first=True)
        self.decoder = nn.LSTMCell(width, width)
        self.pointer = attnfast.PointerAttention(width, 2 * width, width)

    def forward(self, points: Tensor, truth: Tensor | None = None) -> Tensor:
        """Log-probabilities (B, m + 1, m), following `truth` if given and else its own choices."""
        embedded = self.embed(4 * points - 2)
        encoded, (hidden, cell) = self.encoder(embedded)
        memory = self.pointer.prepare(torch.cat([encoded, embedded], -1))
        state, rows = (hidden[0], cell[0]), torch.arange(len(points))
        last, steps = torch.zeros_like(embedded[:, 0]), []
        for step in range(points.shape[1] + 1):
            state = self.decoder(last, state)
            steps.append(self.pointer(state[0], memory))
            last = embedded[rows, steps[-1].argmax(1) if truth is None else truth[:, step]]
        return torch.stack(steps, 1)


def draw(points: Tensor, predicted: Tensor, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for i, (axes, truth) in enumerate(zip(figure.subplots(1, 5), hulls(points[:5]), strict=True)):
        corners = predicted[i].tolist()
        end = corners.index(corners[0], 1) + 1 if corners[0] in corners[1:] else None
        axes.fill(*points[i, truth[truth >= 0]].T, color="0.88", label="true hull")
        axes.plot(*points[i, corners[:end]].T, label="the network's")
        axes.plot(*points[i].T, "k.")
        axes.set(xticks=[], yticks=[], xlim=(-0.05, 1.05), ylim=(-0.05, 1.05), aspect=1)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--picture", default="convex_hull.png")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = PointerNetwork()
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=options.steps)
    for step in range(1, options.steps + 1):
        points = torch.rand(128, 5, 2)
        truth = hulls(points)
        loss = nn.functional.nll_loss(model(points, truth).mT, truth, ignore_index=-1)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    for count in (5, 6, 7, 10):
        points = torch.rand(5000, count, 2)
        with torch.no_grad():
            predicted, truth = model(points).argmax(2), hulls(points)
        right = ((predicted == truth) | (truth < 0)).all(1).float().mean()
        print(f"{count} points: {right:.1%} exactly right")
        if count == 5:
            draw(points, predicted, options.picture)


if __name__ == "__main__":
    main()
