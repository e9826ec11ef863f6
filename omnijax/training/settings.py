"""Defines and checks the settings of a training run."""

import dataclasses
import math
from typing import Any

from omnijax.errors import InputError
from omnijax.models.recipe import Recipe

_LEAST = {"steps": 1, "batch_size": 1, "sequence_rows": 2, "save_every": 1, "keep": 1, "log_every": 1}
_POSITIVE = ("epochs", "learning_rate", "adam_epsilon", "lora_alpha")
_MOST = {"dropout": 0.99, "decay_fraction": 1, "seed": 2**31 - 1}

MAY_CHANGE = ("steps", "epochs", "remat", "save_every", "keep", "log_every")
"""Names the settings that a resumed run may change."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """Holds a run's settings, which `omnijax train --help` describes. A full fine-tune has the authors' defaults."""

    from_scratch: bool = False
    lora_rank: int = 0
    lora_alpha: float | None = None
    steps: int | None = None
    epochs: float = 3
    batch_size: int = 4
    sequence_rows: int | None = None
    learning_rate: float | None = None
    warmup_steps: int = 0
    decay_fraction: float = 0
    weight_decay: float = 0.1
    adam_epsilon: float | None = None
    max_grad_norm: float = 1
    dropout: float = 0
    loss_weights: str | None = None
    dtype: str | None = None
    remat: bool = True
    seed: int = 0
    hold_out: int | None = None
    save_every: int = 500
    keep: int = 2
    log_every: int = 10

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float):
                least, most = _LEAST.get(name, 0), _MOST.get(name, math.inf)
                if not (least <= value <= most and math.isfinite(value)) or (name in _POSITIVE and not value):
                    wanted = "above 0" if name in _POSITIVE else f"at least {least}"
                    limit = f" and at most {most}" if name in _MOST else ""
                    raise InputError(f"{flag(name)} must be {wanted}{limit}, not {value}", name)
        if self.lora_alpha and not self.lora_rank:
            raise InputError("--lora-alpha needs --lora-rank")
        if self.from_scratch and self.lora_rank:
            raise InputError("--lora-rank adapts trained weights, so it cannot go with --from-scratch")

    def with_defaults(self, **defaults: Any) -> "TrainingSettings":
        """Returns a copy in which `defaults` fill the settings that are None."""
        return dataclasses.replace(self, **{k: value for k, value in defaults.items() if getattr(self, k) is None})

    def following(self, recipe: Recipe) -> "TrainingSettings":
        """Returns a copy with the defaults that depend on the talker and the kind of run, so a stored run has them."""
        return self.with_defaults(
            learning_rate=1e-3 if self.from_scratch else 2e-4 if self.lora_rank else recipe.learning_rate,
            # A large epsilon would swamp the gradients of new weights.
            adam_epsilon=1e-8 if self.from_scratch or self.lora_rank else recipe.adam_epsilon,
            lora_alpha=self.lora_scale * self.lora_rank or None,
            loss_weights=recipe.loss_weights,
        )

    @property
    def lora_scale(self) -> float:
        """Returns the factor by which an adapter's product is multiplied."""
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 2.0

    def channel_weights(self, num_codebooks: int) -> list[float]:
        """Returns the weight of the text id's loss, then that of each codebook's loss."""
        written = Recipe().loss_weights if self.loss_weights is None else self.loss_weights
        try:
            weights = [float(weight) for weight in written.split(",")]
        except ValueError:
            weights = []
        if len(weights) not in (2, 1 + num_codebooks) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise InputError(
                f"--loss-weights must be STOP,CODES or {1 + num_codebooks} numbers, none negative and not all 0, "
                f"not {written!r:.80}"
            )
        return weights if len(weights) > 2 else [weights[0], *[weights[1] / num_codebooks] * num_codebooks]


def flag(name: str) -> str:
    """Returns the command-line flag of a setting."""
    return "--" + name.replace("_", "-")
