"""One rank's tensors for an all-reduce with Llama's epilogue, and the results that are right for them."""

import math

import torch

EPSILON = 1e-5
# For values near 1 in bf16, which some contenders round after each rank's addition.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 2**-4, 2**-5


class Problem:
    def __init__(self, tokens, width, rank, ranks, device, stream):
        self.rank, self.ranks, self.stream = rank, ranks, stream
        # In pairs, so that one copy moves the same bytes over the same memory as the epilogue.
        self.operands = torch.empty(2, tokens, width, dtype=torch.bfloat16, device=device)
        self.results = torch.full_like(self.operands, math.nan)
        self.input, self.residual = self.operands
        self.output, self.kept = self.results
        self.weight = torch.empty(width, dtype=torch.bfloat16, device=device)

    def fill(self, seed):
        """Draws new values, and returns the output and the kept value in fp32."""
        # Each rank draws its peers' inputs too, and GPUs of different sizes would draw different numbers.
        source = self.input.device if self.ranks == 1 else "cpu"
        generator = torch.Generator(source).manual_seed(seed)

        def draw(scale):
            return (scale * torch.randn(self.input.shape, generator=generator, device=source)).to(self.input)

        inputs = [draw(self.ranks**-0.5) for _ in range(self.ranks)]
        self.input.copy_(inputs[self.rank])
        self.residual.copy_(draw(1))
        self.weight.copy_(0.5 + torch.rand(self.weight.shape, generator=generator, device=source))
        kept = sum((each.float() for each in inputs), self.residual.float())
        return kept * (kept.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * self.weight.float(), kept

    def add_and_norm(self, total):
        kept = total + self.residual
        return torch.nn.functional.rms_norm(kept, self.weight.shape, self.weight, EPSILON), kept


def count_wrong(results, references):
    """A NaN is wrong, so an element that was never written is too."""
    return sum(
        int((~torch.isclose(result.float(), reference, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)).sum())
        for result, reference in zip(results, references, strict=True)
    )
