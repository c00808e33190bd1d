"""Every transformer that diffusers gives a plan for context parallelism does what the manual's table says."""

import copy
import re

import diffusers
import pytest
import torch

import trt_collectives
from tests.support import diffusion_families, pipelines
from tests.support.compiler import device, require_plugins
from tests.support.launch import ROOT
from tests.support.pipelines import OneStep
from trt_collectives.diffusion import learning, probing
from trt_collectives.diffusion.mesh import mesh_of
from trt_collectives.diffusion.skeleton import Skeleton
from trt_collectives.diffusion.step import Step

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow]

ROWS = re.findall(r"^\| `(\w+DModel)` \| (.*?) \| (.*?) \|$", (ROOT / "docs" / "diffusion.md").read_text(), re.M)
CONTEXT, TENSOR = ({row[0]: row[column] for row in ROWS} for column in (1, 2))
CAUSES = {
    "LTX2VideoTransformer3DModel": "leaves whole .* from cross_attn_rope, with 12, meets a rank's share of hidden",
    "MiniMaxH3ImageTransformer2DModel": "its pdd_step_index is 1 in one call and 0 in another",
}
WHOLE_PIPELINES = {
    "FluxTransformer2DModel": pipelines.flux,
    "WanTransformer3DModel": pipelines.wan,
    "QwenImageTransformer2DModel": pipelines.qwen_image,
    "LTXVideoTransformer3DModel": pipelines.ltx,
}


def test_the_table_has_every_family():
    assert sorted(CONTEXT) == diffusion_families.with_a_plan()
    assert CONTEXT.keys() == diffusion_families.FAMILIES.keys() | WHOLE_PIPELINES.keys()
    for family, result in TENSOR.items():
        assert (result == "No plan") == (getattr(diffusers, family)._tp_plan is None)


@pytest.mark.parametrize("family", diffusion_families.FAMILIES)
def test_with_ulysses(family):
    require_plugins()
    trt_collectives.enable(backend="plugin", timeout=120)
    model, calls = diffusion_families.tiny(family)
    if CONTEXT[family].startswith("Refused"):
        with pytest.raises(trt_collectives.CaptureError, match=f"cannot take {family}: .*{CAUSES[family]}"):
            trt_collectives.compile_diffusion(OneStep(model), calls)
        return
    pipeline = trt_collectives.compile_diffusion(OneStep(copy.deepcopy(model)), calls, disable_tf32=True)
    report = trt_collectives.explain(pipeline.transformer)
    assert list(report.in_pytorch) == [f"aten::{name}" for name in re.findall(r"`(\w+)`", CONTEXT[family])]
    assert report.engines == 1 + len(report.in_pytorch)
    for call in calls:
        torch.testing.assert_close(pipeline(**call), OneStep(model)(**call), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", [family for family, result in TENSOR.items() if result == "Right"])
def test_its_slices_give_the_whole_models_result(family):
    """In PyTorch, with three heads on two ranks."""
    if family in WHOLE_PIPELINES:
        pipeline, _ = pipelines.tiny(WHOLE_PIPELINES[family])
        call = pipelines.CALLS[WHOLE_PIPELINES[family]][1]
    else:
        model, (_, call) = diffusion_families.tiny(family)
        pipeline = OneStep(model)
    model, mesh = pipeline.transformer, mesh_of(diffusers.TensorParallelConfig(2), device())
    skeleton = Skeleton(model, device())
    observed = probing.observe(pipeline, [call], {"transformer": skeleton})["transformer"][:1]
    signature, example, outline = learning.learn(skeleton, observed, mesh)
    step, [(arguments, _)] = Step(model, mesh, device(), signature, example, outline), observed
    tensors, weights = arguments.tensors | signature.made_on_host(outline, device()), step.parts()[-1]
    actual = step(*map(tensors.get, signature.inputs), *weights.values())
    torch.testing.assert_close(actual, list(model(**arguments.values)), rtol=0, atol=1e-4)
    assert sum(x.numel() for x in weights.values()) < sum(x.numel() for x in model.parameters() if x.dim() == 2)
