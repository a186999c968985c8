"""A whole model in one process.

transformers loads stand-ins, which take no memory, and renames and ties them as it would a
checkpoint. Each is then exchanged for the resident tensor. So transformers never allocates room for
the weights on a GPU, and its loader never sees memory that it must not write.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ._job import Stages, merged


def build(from_tensors: Callable[..., Any], stages: Stages) -> Any:
    resident = merged(stages)
    given = {name: _stand_in(t, number) for number, (name, t) in enumerate(resident.items())}
    model = from_tensors(dict(given))
    sources = _sources(model, given)
    weights = model.state_dict()
    if len(sources) < len(weights):
        # It has computed some weights, such as stacked experts, so it needs the values of the rest.
        whole = {name for key, name in sources.items() if weights[key].shape == given[name].shape}
        del model, weights
        given.update({name: resident[name].to("cpu", copy=True) for name in given.keys() - whole})
        model = from_tensors(dict(given))
        sources = _sources(model, given)
    _place(model, _exchange(model, sources, stages), torch.device("cpu"))
    if len({parameter.device for parameter in model.parameters()}) > 1:
        _forward_inputs(model)
    return model


def _stand_in(like: torch.Tensor, number: int) -> torch.Tensor:
    """Untouched pages but for a serial number: transformers ties two weights that compare equal."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    pages = mmap.mmap(-1, like.nbytes + 8, flags=mmap.MAP_PRIVATE)
    pages[:8] = number.to_bytes(8, "little")
    return torch.frombuffer(pages, dtype=like.dtype, count=like.numel()).view(like.shape)


def _sources(model: Any, given: dict[str, torch.Tensor]) -> dict[str, str]:
    """For each of the model's weights that is a view of a given tensor, that tensor's name."""
    names = {(t.untyped_storage().data_ptr(), t.dtype): n for n, t in given.items() if t.numel()}
    return {
        key: names[identity]
        for key, weight in model.state_dict().items()
        if (identity := (weight.untyped_storage().data_ptr(), weight.dtype)) in names
    }


def _exchange(model: Any, sources: dict[str, str], stages: Stages) -> set[torch.Tensor]:
    """Puts resident tensors in the place of stand-ins, and returns those that are parameters."""
    resident, head = merged(stages), model.get_output_embeddings()
    made: dict[tuple[int, torch.device], torch.nn.Parameter] = {}
    weights = model.state_dict(keep_vars=True)
    for key, name in sources.items():
        path, _, attribute = key.rpartition(".")
        module, old = model.get_submodule(path), weights[key]
        # The last stage has tied embeddings of its own.
        source = stages[-1].get(name, resident[name]) if module is head else resident[name]
        view = source.as_strided(old.shape, old.stride(), old.storage_offset())
        if isinstance(old, torch.nn.Parameter):
            new = made.setdefault((id(old), view.device), torch.nn.Parameter(view, False))
            setattr(module, attribute, new)
        else:
            setattr(module, attribute, view.clone())  # a model may update its buffers
    return set(made.values())


def _place(module: torch.nn.Module, resident: set[torch.Tensor], device: torch.device) -> None:
    """Moves buffers and computed weights to the device of the nearest resident parameter."""
    device = next((p.device for p in module.parameters() if p in resident), device)
    for parameter in module.parameters(recurse=False):
        if parameter not in resident:
            parameter.data = parameter.data.to(device)
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(device))
    for child in module.children():
        _place(child, resident, device)


def _forward_inputs(module: torch.nn.Module) -> None:
    """Has each largest part that is on one device fetch its inputs."""
    devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    if len(devices) > 1 or isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict)):
        for child in module.children():
            _forward_inputs(child)
    elif devices:
        (device,) = devices

        def fetch(_: object, *inputs: Any) -> Any:
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)

        module.register_forward_pre_hook(fetch, with_kwargs=True)
