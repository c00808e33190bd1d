"""Tiny Hugging Face models with random weights, and their comparison with a compiled one."""

import contextlib
import copy
import functools
import string
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import trt_collectives
from tests.support.compiler import HAS_GPU, device, engines_of
from tests.support.dtensor_plans import shard
from trt_collectives.llm.checkpoint.collectives import Group
from trt_collectives.llm.checkpoint.loading import load_shard

VOCABULARY, PAD = 64, 0
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": None,
    # With smaller weights the tokens would hardly depend on attention.
    "initializer_range": 0.3,
}


def tiny(family="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def with_random_vectors(model):
    """Norms begin as ones and biases as zeros, which would hide one that is mixed up or left out."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def save_checkpoint(model, folder):
    """With a tokenizer for chats, whose tokens are letters."""
    letters = ["<pad>", *string.ascii_letters, *string.digits, " "]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    tokenizer.chat_template = "Q {{ messages[0].content }} A"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def sharded(model):
    shard(model := copy.deepcopy(model), device())
    return model


def shared_folder(folder, write):
    """The first rank's folder, once ``write`` has filled it."""
    folders = [folder]
    if dist.get_rank() == 0:
        write(folder)
    dist.broadcast_object_list(folders)
    return folders[0]


def loaded_in_shards(model, folder, **plan):
    """By transformers' own plans."""
    config = transformers.DistributedConfig(tp_size=dist.get_world_size(), **{"tp_plan": "auto"} | plan)
    checkpoint = shared_folder(folder, model.save_pretrained)
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, distributed_config=config)


def eager_shard(folder, dtype=None):
    """What ``compile_causal_lm`` reads on this rank, before it is compiled."""
    return load_shard(folder, Group.of(None), dtype, device(), None, max_length=2)


def epilogues_of(model):
    """Of decode's all-reduces, after that of the embedding."""
    return [each.epilogue for each in trt_collectives.explain(model.decode).collectives if each.kind == "all_reduce"][
        1:
    ]


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_bytes(model):
    return sum(local(x).nbytes for x in model.parameters())


def compiled(model, *, max_batch=3, max_length=20, **settings):
    return trt_collectives.compile_causal_lm(
        model, max_batch=max_batch, max_length=max_length, disable_tf32=True, **settings
    )


def prompts(*lengths, seed=0):
    """The arguments of generate for a batch that is padded on the left."""
    generator, longest = torch.Generator().manual_seed(seed), max(lengths)
    input_ids = torch.randint(1, VOCABULARY, (len(lengths), longest), generator=generator, device="cpu").to(device())
    mask = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    return {"input_ids": input_ids.where(mask, PAD), "attention_mask": mask.long()}


def assert_generates_alike(model, expected_of, request, *, tolerance=2e-4, **arguments):
    arguments = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True} | request | arguments
    actual, expected = model.generate(**arguments), expected_of.generate(**arguments)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=tolerance)


class Collected(transformers.generation.BaseStreamer):
    def __init__(self):
        self.items = []

    def put(self, tokens):
        self.items.append(tokens.tolist())

    def end(self):
        self.items.append("end")


def defer_stops(monkeypatch):
    """As transformers does for a compiled model on a GPU."""
    if not HAS_GPU:
        deferred = transformers.generation.utils.DeferredStopCheck
        monkeypatch.setattr(deferred, "is_supported", lambda _, cache, *args, **kwargs: cache is None)
        monkeypatch.setattr(torch, "Event", mock.Mock())


@contextlib.contextmanager
def watching_layers(module, *kinds):
    """Yields a list that gets the arguments and the result of each such layer that the executor runs."""
    calls = []

    def watched(stock, *arguments):
        result = stock(*arguments)
        calls.append(([x.clone() for x in arguments], result.clone()))
        return result

    with contextlib.ExitStack() as stack:
        for step in (step for engine in engines_of(module) for step in engine.executor.steps if step.kind in kinds):
            stack.enter_context(mock.patch.object(step, "function", functools.partial(watched, step.function)))
        yield calls
