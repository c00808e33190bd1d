"""The host memory to read a shard of a checkpoint, and the CPU time to capture and lower it. It builds no engine."""

import argparse
import tempfile
import time
from unittest import mock

import torch
import transformers

import trt_collectives
from benchmarks.host_memory import MODEL, VOCABULARY, measured
from tests.support import causal_lms, quantized_plans
from tests.support.programs import fake_world


def memory(form):
    with tempfile.TemporaryDirectory() as folder:
        stored = quantized_plans.write(folder, MODEL, form, layers=4, vocabulary=VOCABULARY // 8)
        with fake_world(2), measured(f"reading {form or 'bf16'}", stored // 2, loads_them=True):
            causal_lms.eager_shard(folder)


def seconds(layers):
    config = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**config, num_attention_heads=4, num_hidden_layers=layers)
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with (
            fake_world(2),
            trt_collectives.offline(backend="native"),
            mock.patch("trt_collectives.compiler.hooks.build", lambda _, module, *__, **___: module),
            mock.patch("trt_collectives.llm.entry.warn_of_splits"),
        ):
            began = time.process_time()
            trt_collectives.compile_causal_lm(folder, max_batch=4, max_length=64)
            return time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="*", type=int, default=[8, 80])
    arguments = parser.parse_args()
    with torch.no_grad():
        # Imports and first calls are not counted.
        seconds(1)
        for each in (None, "FP8 by block", "INT4"):
            memory(each)
        for count in arguments.layers:
            print(f"capturing and lowering {count} layers: {seconds(count):.1f} s of CPU", flush=True)
