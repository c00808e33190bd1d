"""What models do after a tensor-parallel sum, each as its authors spell it."""

import random

import torch
import torch.nn.functional as F

from tests.support.programs import Program, all_reduce, data, rank

WIDTH = 24
FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def _unit_rms(x):
    x = x.to(torch.float32)
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


def llama(x, weight):
    return weight * _unit_rms(x).to(x.dtype)


def gemma(x, weight):
    return (_unit_rms(x) * (1.0 + weight.float())).type_as(x)


def olmo(x, weight):
    return (weight * _unit_rms(x)).to(x.dtype)


def divided_rms(x, weight):
    wide = x.float()
    return (wide / ((wide * wide).sum(-1).unsqueeze(-1) / x.shape[-1] + 1e-6).sqrt()).to(x.dtype) * weight


def built_in_rms(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight)


def built_in_layer_norm(x, weight):
    return F.layer_norm(x, x.shape[-1:], weight, weight.flip(0))


def written_out_layer_norm(x, weight):
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    return ((x - mean) * (variance + 1e-5) ** -0.5 * weight + weight.flip(0)).to(x.dtype)


NORMS = [llama, gemma, olmo, divided_rms, built_in_rms, built_in_layer_norm, written_out_layer_norm]


def _pre_norm(norm):
    def block(total, residual, weight):
        hidden = residual + total
        return norm(hidden, weight), hidden

    return block


def _gemma_2(total, residual, weight):
    return _pre_norm(gemma)(gemma(total, weight), residual, -weight)


def _gpt_2(total, residual, weight):
    return _pre_norm(built_in_layer_norm)(F.dropout(total + weight * 2, 0.1, training=False), residual, weight)


# By name: a function of the sum, a residual and a row; and what must be fused.
BLOCKS = {
    "llama": (_pre_norm(llama), "residual+rms_norm"),
    "gemma": (_pre_norm(gemma), "residual+rms_norm"),
    "gemma_2": (_gemma_2, "rms_norm+residual+rms_norm"),
    "olmo_2": (lambda total, residual, weight: residual + olmo(total, weight), "rms_norm+residual"),
    "gpt_2": (_gpt_2, "bias+residual+layer_norm"),
    "divided": (_pre_norm(divided_rms), "residual+rms_norm"),
    "built_in": (_pre_norm(built_in_rms), "residual+rms_norm"),
    "written_out": (_pre_norm(written_out_layer_norm), "residual+layer_norm"),
    "bias_last": (lambda total, residual, weight: (residual + total + weight, total), "residual+bias"),
}


def every_block(dtype):
    """Returns the module, and its inputs. Compile it with ``bucket_bytes=0``, since its sums are independent."""

    def forward(x, residual, weight):
        return [block(all_reduce(x * (1 + i)), residual, weight) for i, (block, _) in enumerate(BLOCKS.values())]

    inputs = [data(2, 5, WIDTH).to(dtype), data(2, 5, WIDTH, of_rank=0, seed=1).to(dtype)]
    return Program(forward, data(WIDTH, of_rank=0, seed=2).to(dtype)), inputs


def stack(layers=2, width=WIDTH, dtype=torch.float32):
    """A pre-norm stack whose linear layers are row-parallel."""

    def forward(x, weight, matrix):
        normed = x
        for _ in range(layers):
            normed, x = _pre_norm(llama)(all_reduce(F.linear(normed, matrix)), x, weight)
        return normed

    return Program(forward, data(width, of_rank=0, seed=1).to(dtype), (data(width, width, seed=2) / width).to(dtype))


def random_epilogues(seed):
    """Sums, each followed by random steps that differ between ranks, some of whose values have other readers."""

    def forward(x, y, weight):
        own, values, outputs = random.Random(f"{seed} {rank()}"), [x, y], []
        steps = [
            lambda value: own.choice(NORMS)(value, weight),
            lambda value: own.choice(NORMS)(value.reshape(-1, WIDTH // 2), weight[::2]),
            lambda value: value + own.choice(values).reshape(value.shape),
            lambda value: y.sin().reshape(value.shape) + value,
            lambda value: value.reshape(-1, WIDTH) + weight,
            lambda value: value.flatten(),
            lambda value: value.clone(),
        ]
        for _ in range(4):
            value = all_reduce(own.choice([values[-1], values[-1].flatten()]))
            for _ in range(own.randrange(5)):
                outputs += [value * 2] * (own.random() < 0.3)
                step = own.randrange(len(steps))
                value = steps[step](value.reshape(-1, 2, WIDTH) if step == 0 else value)
            values.append(value.reshape(x.shape) / 2)
        return (*outputs, values[-1])

    return Program(forward, data(WIDTH, seed=seed)), [data(3, 2, WIDTH, seed=seed + i) for i in (1, 2)]


def assert_rounds_like(actual, expected):
    """Statistics in fp32 may tip a 16-bit result now and then. A rounding too many or too few changes a quarter."""
    for got, want in zip(*(torch.utils._pytree.tree_leaves(x) for x in (actual, expected)), strict=True):
        step = 1e-5 if want.dtype == torch.float32 else 2 * torch.finfo(want.dtype).eps
        torch.testing.assert_close(got, want, rtol=step, atol=step)
        assert want.dtype == torch.float32 or (got != want).float().mean() <= 0.02
