"""One expert on each rank. Tokens travel to it in slots of a fixed capacity, so the whole layer is one engine.

mpirun -n 2 python examples/experts.py

Hugging Face's mixtures of experts need none of this: see generate.py.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from compile_and_compare import compile_and_compare

import trt_collectives


class RoutedLayer(torch.nn.Module):
    def __init__(self, router: torch.nn.Module, expert: torch.nn.Module, capacity: int) -> None:
        super().__init__()
        self.router, self.expert, self.capacity = router, expert, capacity

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        destination, slots = self.router(tokens).argmax(-1), dist.get_world_size() * self.capacity
        chosen = F.one_hot(destination, dist.get_world_size())
        place = (chosen.cumsum(0) * chosen).sum(-1) - 1
        # A token beyond the capacity goes to a spare slot, and comes back as zeros.
        slot = torch.where(place < self.capacity, destination * self.capacity + place, slots)
        sent = tokens.new_zeros(slots + 1, tokens.shape[1]).index_put((slot,), tokens)[:-1]
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        dist.all_to_all_single(returned := torch.empty_like(sent), self.expert(received))
        return F.pad(returned, (0, 0, 0, 1))[slot]


device = trt_collectives.init_distributed()
torch.manual_seed(0)
router = torch.nn.Linear(64, dist.get_world_size()).to(device)
experts = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).to(device) for _ in range(router.out_features)]
tokens = torch.randn(dist.get_world_size(), 16, 64)[dist.get_rank()].to(device)
expected = torch.stack([experts[router(token).argmax()](token) for token in tokens]).detach()
compile_and_compare(RoutedLayer(router, experts[dist.get_rank()], capacity=16), tokens, expected=expected)
trt_collectives.disconnect()
dist.destroy_process_group()
