"""Seeded normal tensors."""

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Normals:
    def __init__(self, device, dtype, seed):
        self.generator, self._dtype = torch.Generator(device).manual_seed(seed), dtype

    def __call__(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator, device=self.generator.device, dtype=dtype or self._dtype)
