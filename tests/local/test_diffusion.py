"""What ``compile_diffusion`` learns from its calls, and what it refuses."""

import re

import diffusers
import pytest
import torch

import trt_collectives
from tests.support import pipelines
from tests.support.pipelines import CALLS, OneStep, flux, wan
from tests.support.programs import fake_world
from trt_collectives import CaptureError
from trt_collectives.diffusion import learning, probing
from trt_collectives.diffusion.mesh import Mesh, mesh_of
from trt_collectives.diffusion.skeleton import Skeleton
from trt_collectives.ops.groups import Group
from trt_collectives.serving import progress

CPU = torch.device("cpu")
CONTEXT, TENSOR = diffusers.ContextParallelConfig, diffusers.TensorParallelConfig


def signature_of(make, calls):
    pipeline = pipelines.tiny(make)[0].to(CPU)
    skeleton, before = Skeleton(pipeline.transformer, CPU), torch.get_rng_state()
    observed = probing.observe(pipeline, calls, {"transformer": skeleton})["transformer"]
    assert torch.equal(torch.get_rng_state(), before)
    return learning.learn(skeleton, observed, Mesh(ulysses=Group((0, 1), 0)))[0]


def compile_offline(pipeline, calls, ranks=2, **arguments):
    with fake_world(ranks), trt_collectives.offline():
        trt_collectives.compile_diffusion(pipeline.to(CPU), calls, **arguments)


def test_a_tall_and_a_wide_video_allow_one_that_is_both():
    signature = signature_of(wan, [CALLS[wan][1], CALLS[wan][1] | {"height": 16, "width": 32}])
    assert str(signature.inputs["hidden_states"]) == "float32 of shape [1, 4, 3, 8 to 16, 8 to 16]"
    assert str(signature.inputs["table 0 from rope"]) == "float32 of shape [1, 48 to 192, 1, 16]"
    assert signature.read_by_tables == []


def test_any_length_of_prompt_is_taken_and_sizes_as_numbers_are_free():
    signature = signature_of(pipelines.qwen_image, [CALLS[pipelines.qwen_image][0] | {"num_images_per_prompt": 2}])
    assert str(signature.inputs["encoder_hidden_states"]) == "float32 of shape [2, 1 to 7, 32]"
    assert "img_shapes" not in signature.forms and signature.forms["return_dict"] == "False"
    assert signature.masks["encoder_hidden_states_mask"].sizes == [("encoder_hidden_states", dim) for dim in (0, 1)]


def test_groups_follow_the_degrees_with_tensor_parallelism_innermost():
    with fake_world(8, own_rank=5):
        mesh = mesh_of([TENSOR(2), CONTEXT(ring_degree=2, ulysses_degree=2)], CPU)
    assert [group.ranks for group in mesh] == [(1, 5), (5, 7), (4, 5)] and mesh.context_position == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"calls": CALLS[flux][0]}, TypeError, "calls must be a list"),
        ({"calls": []}, TypeError, "calls must be a list"),
        ({"parallel": "ulysses"}, TypeError, "parallel must be diffusers' ContextParallelConfig"),
        ({"parallel": CONTEXT(ring_degree=4)}, ValueError, r"is for 4 rank\(s\), but the job has 2"),
        ({"parallel": TENSOR(4), "ranks": 4}, CaptureError, "only 3 attention heads for 4 ranks"),
        ({"overlap": False}, TypeError, "pass it to trt_collectives.enable"),
        (
            {"calls": [CALLS[flux][0] | {"joint_attention_kwargs": {"scale": x}} for x in (0.5, 1.0)]},
            CaptureError,
            "its joint_attention_kwargs is {'scale': 0.5} in one call and {'scale': 1.0} in another",
        ),
    ],
)
def test_arguments_that_do_not_fit_are_refused_and_the_pipeline_stays_as_it_was(arguments, error, message):
    pipeline, whole = (each.to(CPU) for each in pipelines.tiny(flux))
    with pytest.raises(error, match=message):
        compile_offline(pipeline, **{"calls": CALLS[flux][:1]} | arguments)
    assert torch.equal(*(pipelines.picture(each, CALLS[flux][0]) for each in (pipeline, whole)))


def test_a_long_build_says_what_it_is_doing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.005)
    compile_offline(pipelines.tiny(flux)[0], CALLS[flux][:1])
    said = list(dict.fromkeys(re.findall(r" s\] compiling transformer: (\w+)", capsys.readouterr().err)))
    assert said == ["tracing", "lowering", "converting", "building", "done"]


def test_what_is_no_pipeline_is_refused():
    with pytest.raises(TypeError, match=r"as from DiffusionPipeline\.from_pretrained, not WanTransformer3DModel"):
        compile_offline(pipelines.wan_transformer(), CALLS[wan])


def test_a_transformer_that_no_call_reaches_is_named():
    with pytest.raises(ValueError, match="none of calls reaches the pipeline's transformer_2"):
        compile_offline(pipelines.tiny(wan, has_two=True)[0], [CALLS[wan][0] | {"num_inference_steps": 1}])


def first_block(change):
    return lambda model: model.blocks[0].ffn.register_forward_hook(lambda _, __, x: change(x))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: setattr(model, "_cp_plan", None), "no plan for its context parallelism"),
        (lambda model: model.enable_layerwise_casting(torch.float16), "has a hook for layerwise_casting"),
        (lambda model: model.proj_out.double(), "proj_out.weight is not a plain tensor of 16 or 32 bits"),
        (first_block(lambda x: x - x.mean(1, keepdim=True)), r"mixes the tokens .* in mean, at .*test_diffusion.py"),
        (first_block(lambda x: x.roll(1, 1)), "mixes the tokens that its plan splits, in roll"),
        (first_block(lambda x: x.softmax(1)), "mixes the tokens that its plan splits, in softmax"),
        (first_block(lambda x: (x @ x.mT).softmax(2) @ x), "mixes the tokens that its plan splits, in "),
        (first_block(lambda x: x * x.sum().item()), "does not run on these arguments without the values"),
    ],
)
def test_a_transformer_that_would_be_wrong_is_refused(spoil, message):
    spoil(model := pipelines.wan_transformer())
    call = {"hidden_states": torch.ones(1, 4, 3, 2, 2), "timestep": torch.ones(1)}
    with pytest.raises(CaptureError, match=f"cannot take WanTransformer3DModel: .*{message}"):
        compile_offline(OneStep(model), [call | {"encoder_hidden_states": torch.ones(1, 5, 32)}])


@pytest.mark.parametrize("widths", [[4], [2, 4]])
def test_a_timestep_for_each_token_that_the_plan_leaves_whole_is_refused(widths):
    def call(width):
        sizes, text = {"num_frames": 1, "height": 3, "width": width}, torch.ones(1, 5, 32)
        tensors = {"hidden_states": torch.ones(1, 3 * width, 4), "timestep": torch.ones(1, 3 * width)}
        return sizes | tensors | {"encoder_hidden_states": text, "encoder_attention_mask": torch.ones(1, 5)}

    with pytest.raises(CaptureError, match=r"cannot take LTXVideoTransformer3DModel: .*its plan"):
        compile_offline(OneStep(pipelines.ltx().transformer), list(map(call, widths)))
