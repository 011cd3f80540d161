"""A model with its optimiser: one update, the validation loss, and the state that resumes them."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnfast.rnnsearch.batching import Example
from attnfast.rnnsearch.config import PAD, ModelConfig, TrainingConfig
from attnfast.rnnsearch.distributed import Workers
from attnfast.rnnsearch.model import RNNsearch, pad
from attnfast.rnnsearch.weights import set_weights
from attnfast.support.errors import InputError, argument

_WARM_UP = 0.04  # share of all updates over which the learning rate rises; it then falls to zero
_DIVERGED = 10  # times the loss of a uniform guess


def count_tokens(examples: Sequence[Example]) -> int:
    return sum(len(target) for _, target in examples)


class CrossEntropies(torch.autograd.Function):
    """Logits (R, V) and tokens (R) -> the summed cross-entropies against those and uniform ones.

    Autograd would write a matrix for the gradient of each, and a third for their sum.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        log_probabilities = logits.log_softmax(-1)
        ctx.save_for_backward(log_probabilities, tokens)
        entropy = nn.functional.nll_loss(log_probabilities, tokens, reduction="sum")
        return entropy, -log_probabilities.sum() / logits.shape[-1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_true: Tensor, of_uniform: Tensor) -> tuple[Tensor, None]:
        log_probabilities, tokens = ctx.saved_tensors
        gradient = log_probabilities.exp()
        of_each = -of_uniform / gradient.shape[-1]
        torch.addcmul(of_each, gradient, of_true + of_uniform, out=gradient)
        gradient[torch.arange(len(tokens), device=tokens.device), tokens] -= of_true
        return gradient, None


class Trainer:
    """Each worker takes a share of every batch, so the updates are those of one process."""

    def __init__(self, config: ModelConfig, settings: TrainingConfig, workers: Workers) -> None:
        self.settings, self.workers = settings, workers
        torch.manual_seed(settings.seed)
        self.model = RNNsearch(config).to(workers.device)
        self.replica = workers.replicate(self.model)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            betas=(0.9, 0.98),
            weight_decay=settings.weight_decay,
            fused=workers.device.type in ("cpu", "cuda"),
        )
        self.scaler = torch.amp.GradScaler(
            workers.device.type, enabled=settings.precision == "float16"
        )

    def update(self, batch: Sequence[Example], step: int, steps: int) -> float:
        """Make update number `step` of `steps`; return the batch's summed cross-entropy."""
        settings, workers = self.settings, self.workers
        # Seeding each step spares the checkpoint every device's generator state.
        torch.manual_seed(random.Random(f"{settings.seed} {step} {workers.rank}").getrandbits(63))
        rate = min((step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP), 1)
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * rate

        self.model.train()
        entropy, uniform = self._losses(self.replica, batch, settings.teacher_forcing)
        loss = torch.lerp(entropy, uniform, settings.label_smoothing)
        self.optimizer.zero_grad()
        self.scaler.scale(loss * (workers.count / count_tokens(batch))).backward()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip_norm or math.inf)
        total = workers.total(entropy.detach())
        # In float16 an overflowing gradient is routine: the scaler skips that update.
        if not math.isfinite(total) or not (self.scaler.is_enabled() or norm.isfinite()):
            raise self.divergence(step + 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return total

    def divergence(self, update: int) -> InputError:
        return InputError(
            f"training diverged at update {update}: "
            f"try a {argument('learning_rate')} below {self.settings.learning_rate}"
        )

    @torch.no_grad()
    def is_sound(self, example: Example) -> bool:
        """Whether the weights are worth saving. An update cannot tell that of its own result."""
        self.model.eval()
        guessing = len(example[1]) * math.log(self.model.config.target_vocabulary)
        entropy = self._losses(self.model, [example] * self.workers.count, 1.0)[0]
        finite = all(parameter.isfinite().all() for parameter in self.model.parameters())
        return finite and bool(entropy < _DIVERGED * guessing)

    @torch.no_grad()
    def validate(self, batches: Sequence[Sequence[Example]]) -> float:
        """Return the cross-entropy per target token."""
        self.model.eval()
        entropy = torch.stack([self._losses(self.model, batch, 1.0)[0] for batch in batches])
        return self.workers.total(entropy.sum()) / sum(map(count_tokens, batches))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the weights and the optimiser's tensors by name, and the loss scaler's numbers."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.model.named_parameters():
            tensors[name] = parameter
            for slot, tensor in self.optimizer.state.get(parameter, {}).items():
                tensors[f"{name}/{slot}"] = tensor
        return tensors, self.scaler.state_dict()

    def restore(self, tensors: Mapping[str, Tensor], scaler: dict[str, Any]) -> None:
        set_weights(self.model, tensors)
        optimizer = self.optimizer.state_dict()
        for index, (name, _) in enumerate(self.model.named_parameters()):
            slots = {key: t for key, t in tensors.items() if key.startswith(f"{name}/")}
            optimizer["state"][index] = {key.partition("/")[2]: t for key, t in slots.items()}
        self.optimizer.load_state_dict(optimizer)
        self.scaler.load_state_dict(scaler)

    def _losses(
        self, model: nn.Module, batch: Sequence[Example], teacher_forcing: float
    ) -> tuple[Tensor, Tensor]:
        """Sum this worker's cross-entropy against the true tokens, and against uniform ones."""
        device, precision = self.workers.device, self.settings.precision
        share = batch[self.workers.rank :: self.workers.count]
        # A worker left without a sentence must still join the gradient exchange, with weight 0.
        source, target = (pad(side, device) for side in zip(*(share or batch[:1]), strict=True))
        with torch.autocast(device.type, getattr(torch, precision), precision != "float32"):
            logits = model(source, target, teacher_forcing)
        entropy, uniform = CrossEntropies.apply(logits.float(), target[target != PAD])
        return entropy * bool(share), uniform * bool(share)
