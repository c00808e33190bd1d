"""A Llama in two stages. The first rank's engine ends in a send, and the second's begins with the receive.

mpirun -n 2 python examples/pipeline.py
"""

import torch
import torch.distributed as dist
import transformers
from compile_and_compare import compile_and_compare

import trt_collectives


class FirstStage(torch.nn.Module):
    def __init__(self, model: transformers.LlamaForCausalLM) -> None:
        super().__init__()
        self.decoder = model.model
        self.decoder.layers, self.decoder.norm = self.decoder.layers[:1], torch.nn.Identity()

    def forward(self, input_ids: torch.Tensor) -> None:
        for microbatch in input_ids.chunk(2):
            dist.send(self.decoder(microbatch, use_cache=False).last_hidden_state, 1)


class LastStage(torch.nn.Module):
    def __init__(self, model: transformers.LlamaForCausalLM) -> None:
        super().__init__()
        self.model = model
        model.model.layers = model.model.layers[1:]

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        logits = []
        for microbatch in input_ids.chunk(2):
            hidden = torch.empty(*microbatch.shape, self.model.config.hidden_size, device=microbatch.device)
            dist.recv(hidden, 0)
            logits.append(self.model(inputs_embeds=hidden, use_cache=False).logits)
        return torch.cat(logits)


device = trt_collectives.init_distributed()
torch.manual_seed(0)
sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2)).to(device).eval()
input_ids = torch.randint(256, (4, 8)).to(device)
if dist.get_rank() == 0:
    compile_and_compare(FirstStage(model), input_ids, expected=None)
else:
    expected = model(input_ids).logits.detach()
    compile_and_compare(LastStage(model), input_ids, expected=expected)
trt_collectives.disconnect()
dist.destroy_process_group()
