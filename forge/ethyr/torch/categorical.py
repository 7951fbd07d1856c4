"""Actions made of independent choices, with the logits of all of them side by side."""

from itertools import accumulate, pairwise

import torch


class MultiCategorical:
    """`logits[..., sum(sizes)]` are minus infinity where a choice is illegal."""

    def __init__(self, logits: torch.Tensor, sizes: tuple[int, ...]) -> None:
        bounds = pairwise(accumulate(sizes, initial=0))
        self._log_probs = [logits[..., start:end].log_softmax(-1) for start, end in bounds]

    def sample(self, noise: torch.Tensor) -> torch.Tensor:
        """Actions `[..., parts]` from uniform `noise` of that shape, the same on any device."""
        choices = []
        for part, log_probs in enumerate(self._log_probs):
            probs = log_probs.exp()
            passed = (probs.cumsum(-1) > noise[..., part, None]) & (probs > 0)
            # The first choice to pass the noise; if rounding leaves none, the likeliest.
            choices.append(probs.masked_fill(passed, 2).argmax(-1))
        return torch.stack(choices, -1)

    def mode(self) -> torch.Tensor:
        return torch.stack([log_probs.argmax(-1) for log_probs in self._log_probs], -1)

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        chosen = [
            log_probs.gather(-1, actions[..., part, None].long())
            for part, log_probs in enumerate(self._log_probs)
        ]
        return torch.cat(chosen, -1).sum(-1)

    def entropy(self) -> torch.Tensor:
        log_probs = torch.cat(self._log_probs, -1)
        return -(log_probs.exp() * log_probs.masked_fill(log_probs == -torch.inf, 0)).sum(-1)
