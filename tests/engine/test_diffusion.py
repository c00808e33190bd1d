"""Pipelines against the same ones unsharded and uncompiled."""

import diffusers
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import trt_collectives
from tests.support import pipelines
from tests.support.causal_lms import shared_folder
from tests.support.compiler import device, require_plugins, require_room_for, running_engines
from tests.support.pipelines import CALLS, assert_same_pictures, compiled, flux, picture, wan
from tests.support.programs import rank, size
from trt_collectives import CollectiveError

pytestmark = pytest.mark.ranks(2)

ULYSSES, TENSOR = diffusers.ContextParallelConfig(ulysses_degree=2), diffusers.TensorParallelConfig(2)


@pytest.fixture(scope="module", autouse=True)
def engines():
    require_plugins()
    require_room_for(size())
    with running_engines():
        trt_collectives.enable(backend="plugin", timeout=120)
        yield


class TestFlux:
    @pytest.fixture(scope="class")
    def both(self, engines):
        return compiled(flux)

    def test_one_engine_gives_the_unsharded_pictures_at_three_sizes(self, both):
        assert_same_pictures(*both, CALLS[flux])
        assert isinstance(both[0], diffusers.FluxPipeline) and both[0].transformer.config == both[1].transformer.config

    def test_without_a_generator_all_ranks_draw_the_first_ranks_noise(self, both):
        results = []
        for pipeline, seed in zip(both, (rank(), 0), strict=True):
            torch.manual_seed(seed)
            results.append(pipeline(**CALLS[flux][1])[0])
        torch.testing.assert_close(*results)

    def test_all_ranks_take_the_first_ranks_latents(self, both):
        def call(seed):
            return CALLS[flux][1] | {"latents": torch.randn(1, 15, 4, generator=torch.Generator().manual_seed(seed))}

        torch.testing.assert_close(picture(both[0], call(rank())), picture(both[1], call(0)))

    def test_guidance_callbacks_and_another_scheduler(self, both, monkeypatch):
        for each in both:
            monkeypatch.setattr(each, "scheduler", diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True))
        call = CALLS[flux][1] | {"negative_prompt": "b", "true_cfg_scale": 3.0}
        call["callback_on_step_end"] = lambda _, step, time, tensors: {"latents": tensors["latents"] * 0.9}
        results = []
        for pipeline, seed in zip(both, (rank(), 0), strict=True):
            torch.manual_seed(seed)
            results.append(picture(pipeline, call, seed))
        torch.testing.assert_close(*results)

    @pytest.mark.parametrize(
        ("change", "error", "message"),
        [
            ({"height": 20, "width": 20}, ValueError, r"hidden_states as float32 of shape \[1 to 2, 1 to 16, 4\]"),
            ({"joint_attention_kwargs": {"scale": 0.5}}, ValueError, "joint_attention_kwargs = None, but it is"),
        ],
    )
    def test_a_call_beyond_those_given_is_refused_and_the_next_works(self, both, change, error, message):
        with pytest.raises(error, match=message):
            both[0](**CALLS[flux][0] | change)
        assert_same_pictures(*both, CALLS[flux][:1])

    def test_different_prompts_are_refused(self, both):
        with pytest.raises(CollectiveError, match="called the pipeline with different prompt; give every rank"):
            both[0](**CALLS[flux][0] | {"prompt": "ab"[rank()]})
        assert_same_pictures(*both, CALLS[flux][:1])

    @pytest.mark.parametrize("failing", [0, 1])
    @pytest.mark.parametrize("at", [0, 1])
    @pytest.mark.parametrize("error", [BrokenPipeError, KeyboardInterrupt])
    def test_a_failure_on_one_rank_is_one_on_all_and_the_next_call_works(self, both, failing, at, error):
        def callback(_pipeline, step, _time, tensors):
            if (rank(), step) == (failing, at):
                raise error("the client has gone")
            return tensors

        with pytest.raises(error if rank() == failing else CollectiveError, match="the client has gone"):
            both[0](**CALLS[flux][0], callback_on_step_end=callback)
        assert_same_pictures(*both, CALLS[flux][:1])

    def test_an_interruption_on_one_rank_is_an_error_on_all(self, both):
        def callback(pipeline, _step, _time, tensors):
            pipeline._interrupt = rank() == 0
            return tensors

        with pytest.raises(CollectiveError, match="rank 0 is in the end of the pipeline, but rank 1 is in a denoising"):
            both[0](**CALLS[flux][0], callback_on_step_end=callback)
        assert_same_pictures(*both, CALLS[flux][:1])

    def test_what_would_miss_the_engine_is_refused(self, both, tmp_path):
        with pytest.raises(ValueError, match="call unload_lora_weights before compile_diffusion"):
            both[0].unload_lora_weights()
        with pytest.raises(ValueError, match="would leave out the compiled transformers"):
            both[0].save_pretrained(tmp_path)
        with pytest.raises(AttributeError, match="has no enable_cache; call that before"):
            both[0].transformer.enable_cache(None)
        with pytest.raises(ValueError, match="compiled already"):
            trt_collectives.compile_diffusion(both[0], CALLS[flux])

    def test_it_saves_and_loads(self, both, tmp_path):
        both[0].save(folder := shared_folder(tmp_path, lambda _: None))
        loaded = diffusers.FluxPipeline(**both[1].components | {"transformer": None})
        assert trt_collectives.load_diffusion(loaded, folder) is loaded
        assert_same_pictures(loaded, both[1], CALLS[flux][1:])
        with pytest.raises(ValueError, match="is not for load_causal_lm; use load_diffusion"):
            trt_collectives.load_causal_lm(folder)


@pytest.mark.slow
@pytest.mark.parametrize("make", [pipelines.qwen_image, pipelines.ltx])
def test_sizes_that_come_as_numbers_and_masked_attention(make):
    pipeline, whole = compiled(make)
    assert_same_pictures(pipeline, whole, [*CALLS[make], CALLS[make][2] | {"prompt": ["a", "a long prompt"]}])


@pytest.mark.slow
def test_wan_with_two_transformers_saves_and_loads(tmp_path):
    pipeline, whole = compiled(wan, has_two=True)
    assert_same_pictures(pipeline, whole, CALLS[wan])
    for each in (pipeline, whole):
        # Its timesteps are floats, and the first one's integers.
        each.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    assert_same_pictures(pipeline, whole, CALLS[wan][1:2])
    pipeline.save(folder := shared_folder(tmp_path, lambda _: None))
    loaded = diffusers.WanPipeline(
        **whole.components | {"transformer": None, "transformer_2": None}, boundary_ratio=0.7
    )
    assert_same_pictures(trt_collectives.load_diffusion(loaded, folder), whole, CALLS[wan][1:2])
    assert trt_collectives.explain(loaded.transformer_2).engines == 1


@pytest.mark.slow
def test_a_timestep_for_each_token_in_a_tall_and_a_wide_video():
    pipeline, whole = pipelines.tiny(wan, expand_timesteps=True)
    calls = [CALLS[wan][1], CALLS[wan][1] | {"height": 16, "width": 32}]
    trt_collectives.compile_diffusion(pipeline, calls, disable_tf32=True)
    assert_same_pictures(pipeline, whole, [*calls, calls[0] | {"width": 32}])


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("make", "parallel", "groups"),
    [
        (wan, lambda: diffusers.ContextParallelConfig(ring_degree=2, ulysses_degree=2), {"all_to_all", "all_gather"}),
        (flux, lambda: [ULYSSES, TENSOR], {"all_to_all", "all_gather", "all_reduce"}),
    ],
    ids=["ring and Ulysses", "Ulysses and tensor"],
)
def test_a_mesh_of_two_by_two(make, parallel, groups):
    pipeline, whole = compiled(make, parallel=parallel())
    assert_same_pictures(pipeline, whole, CALLS[make])
    collectives = trt_collectives.explain(pipeline.transformer).collectives
    assert {each.kind for each in collectives} == groups and len({each.ranks for each in collectives}) == 2


@pytest.mark.slow
def test_a_ring_on_the_users_mesh_with_a_mask():
    mesh = init_device_mesh(device().type, (2, 1), mesh_dim_names=("ring", "ulysses"))
    pipeline, whole = compiled(pipelines.ltx, parallel=diffusers.ContextParallelConfig(ring_degree=2, mesh=mesh))
    assert_same_pictures(pipeline, whole, CALLS[pipelines.ltx])
    assert {each.kind for each in trt_collectives.explain(pipeline.transformer).collectives} == {"all_gather"}
