import numpy as np
import torch

from forge.core.simd import WIDE
from forge.ethyr.kernels import Choices, softmax


def test_softmax_equals_torchs_at_every_size_and_scale():
    rng = np.random.default_rng(0)
    parts = [
        rng.normal(0, scale, size).astype(np.float32)
        for size in (1, 2, 5, 36, 100)
        for scale in (1e-3, 1, 10, 1e3, 1e30)
    ]
    starts = np.cumsum([0, *map(len, parts)], dtype=np.uint32)
    logits = np.concatenate([*parts, np.zeros(WIDE, np.float32)])
    choices = Choices(starts, np.zeros_like(starts), logits, np.zeros_like(logits))
    softmax(choices, len(parts))

    expected = torch.cat([torch.from_numpy(part).double().log_softmax(0) for part in parts])
    np.testing.assert_allclose(choices.log_probs[:-WIDE], expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(choices.probs[:-WIDE], expected.exp(), rtol=5e-6, atol=1e-25)
