"""Makes modules that hold slices of their weights compute the whole result. No DTensor is used: it is slow to trace."""

import copy
import dataclasses
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F


@dataclasses.dataclass(frozen=True)
class Group:
    """The ranks that share a model; by default, one alone. Each method changes a module in place."""

    process_group: dist.ProcessGroup | None = None
    ranks: tuple[int, ...] = (0,)
    position: int = 0

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> "Group":
        """None stands for the whole job."""
        if not dist.is_initialized():
            return Group()
        return Group(group, tuple(dist.get_process_group_ranks(group)), dist.get_rank(group))

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum_outputs(self, module: Any, columns: range | None = None) -> None:
        """Row parallelism. With ``columns`` the module takes those from a whole input. The bias is added once."""
        bias = getattr(module, "bias", None)
        if bias is not None:
            module.bias, module.bias_after_sum = None, bias
        if columns is not None:
            module.register_forward_pre_hook(lambda _, args: args[0][..., columns.start : columns.stop])

        def finish(module: Any, _: object, output: torch.Tensor) -> torch.Tensor:
            total = self._all_reduce(output)
            return total if bias is None else total + module.bias_after_sum

        module.register_forward_hook(finish)

    def gather_outputs(self, module: torch.nn.Module, most: int, size: int) -> None:
        """Column parallelism. Each rank has ``most`` of the ``size`` outputs, but the last may have fewer."""

        def gather(_module: object, _args: object, output: torch.Tensor) -> torch.Tensor:
            own = F.pad(output, (0, most - output.shape[-1])) if output.shape[-1] < most else output
            parts = [torch.empty_like(own) for _ in self.ranks]
            dist.all_gather(parts, own.contiguous(), group=self.process_group)
            return torch.cat(parts, -1)[..., :size].contiguous()

        module.register_forward_hook(gather)

    def look_up_rows(self, embedding: Any, rows: range) -> None:
        """Vocabulary parallelism. A subclass may scale what it looks up."""
        whole, embedding.padding_idx = embedding.forward, None

        def forward(tokens: torch.Tensor) -> torch.Tensor:
            local = tokens - rows.start
            within = local.clamp(0, len(rows) - 1)
            return self._all_reduce(whole(within).masked_fill((within != local).unsqueeze(-1), 0))

        embedding.forward = forward

    def route_to(self, experts: Any, own: range) -> None:
        """Expert parallelism. Every rank has all tokens, so no all-to-all is needed."""
        whole, experts.num_experts = experts.forward, len(own)

        def forward(hidden_states: torch.Tensor, *routing: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
            topk_ids, topk_weights = *routing, *named.values()
            is_remote = (topk_ids < own.start) | (topk_ids >= own.stop)
            local_ids = (topk_ids - own.start).masked_fill(is_remote, len(own))
            return self._all_reduce(whole(hidden_states, local_ids, topk_weights.masked_fill(is_remote, 0)))

        experts.forward = forward

    def _all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, group=self.process_group)
        return tensor


def set_heads(attention: Any, heads: int, kv_heads: int) -> None:
    """An attention may read the numbers from itself or from its config, which it shares with the rest of the model."""
    counts = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    counts["num_key_value_groups"] = heads // kv_heads
    holders = [attention]
    if hasattr(attention, "config"):
        attention.config = copy.copy(attention.config)
        holders.append(attention.config)
    for holder in holders:
        vars(holder).update({name: count for name, count in counts.items() if name in vars(holder)})
