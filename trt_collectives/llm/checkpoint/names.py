"""Finds each of a model's parameters among a checkpoint's tensors, by transformers' own rules of conversion."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from trt_collectives.llm.checkpoint.weights import Weight, joined


def by_parameter(model: Any, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """Under the model's names. It also has the tensors that the model has no use for."""
    mapping, expected = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in mapping if isinstance(rule, rules.WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, rules.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found, sources = {}, defaultdict[str, dict[str, list[Weight]]](lambda: defaultdict(list))
    for key in sorted(stored, key=rules.dot_natural_key):
        name, pattern = rules.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if pattern is None or name not in expected:
            found[name] = stored[key]
        else:
            sources[name][pattern].append(stored[key])
    for name, collected in sources.items():
        rule = by_pattern[next(iter(collected))]
        names = [name.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
        parts = [collected[pattern] for pattern in rule.source_patterns if pattern in collected]
        try:
            for operation in rule.operations:
                parts = _converted(operation, parts, [expected[each].shape for each in names])
        except ValueError as error:
            raise ValueError(f"cannot read {name} from the checkpoint: {error}") from None
        found |= {each: weight for each, (weight,) in zip(names, parts, strict=True)}
    for copy, original in model.all_tied_weights_keys.items():
        if (weight := found.get(original) or found.get(copy)) is not None:
            found = {copy: weight, original: weight} | found
    return found


def _converted(operation: Any, parts: Sequence[Sequence[Weight]], shapes: Sequence[torch.Size]) -> list[list[Weight]]:
    """``parts`` has a list for each of the rule's sources, and ``shapes`` those of its targets."""
    kind, first = type(operation), parts[0][0]
    if kind is rules.MergeModulelist and operation.dim == 0:
        return [[joined([each.with_leading_dimension() for each in listed], 0)] for listed in parts]
    if kind is rules.Concatenate:
        return [[joined([each for listed in parts for each in listed], operation.dim)]]
    if kind is rules.Transpose:
        is_done = operation.check_dims and first.shape == shapes[0]
        return [[first if is_done else first.transpose(operation.dim0, operation.dim1)]]
    if kind in (rules.Split, rules.Chunk):
        dim, sizes = operation.dim, [shape[operation.dim] for shape in shapes]
        if sum(sizes) != first.shape[dim]:
            raise ValueError(f"the shape {list(first.shape)} does not split into {sizes}")
        return [[first.map(lambda x, i=i: x.narrow(dim, sum(sizes[:i]), sizes[i]))] for i in range(len(sizes))]  # type: ignore[misc]
    raise ValueError(
        f"transformers converts it with {kind.__name__}, which needs the whole tensor; load the model with "
        "from_pretrained, and pass that"
    )
