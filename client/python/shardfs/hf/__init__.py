"""transformers models whose parameters are a job's resident memory."""

from __future__ import annotations

import collections
import errno
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from .._errors import ShardfsError
from .._jobs import StrPath, wait
from . import _parallel, _whole
from ._job import Job, Stages, local_part

__all__ = ["load_model"]


def load_model(
    job_dir: StrPath,
    model_class: Any = None,
    *,
    replica: int | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Any:
    """Return a finished job's model, ready for inference, without copying its weights.

    The stages of a pp job become one model. For a tp job, call this in each of `tp` processes under
    torchrun. `model_class` may be an auto class, and by default is the one that the config names.
    `replica` defaults to the first on this machine. With `timeout`, wait that many seconds for the
    job to appear and finish. Other options, such as `config`, go to `from_pretrained`.
    """
    for fixed in ("dtype", "torch_dtype", "device_map"):
        if options.pop(fixed, "auto") != "auto":
            raise ValueError(f"the job decides {fixed}: set dtype= or adapters= in its manifest")
    if timeout is not None:
        wait(job_dir, timeout)
    job = Job(Path(job_dir))
    config = _read_config(job, options.pop("config", None))
    model_class = _choose_class(config, model_class)
    stages = job.attach(_parallel.own_index(job) if job.tp > 1 else 0, replica)
    options.update(config=config, dtype=_main_dtype(stages))

    def from_tensors(tensors: dict[str, Any], **more: Any) -> Any:
        model, report = model_class.from_pretrained(
            None, state_dict=tensors, output_loading_info=True, **options, **more
        )
        if missing := sorted(report["missing_keys"]):
            raise ShardfsError(
                errno.ENOENT,
                f"{model_class.__name__} needs {_some(missing)}, which {job.path} does not hold "
                "on this machine",
            )
        return model

    if job.tp > 1:
        model = _parallel.build(from_tensors, stages, job, _on_meta(model_class, config))
    else:
        model = _whole.build(from_tensors, stages)
    model.requires_grad_(False)
    _describe(model, job)
    _warn_of_copies(model, stages)
    return model


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _read_config(job: Job, given: Any) -> Any:
    if given is None and not (job.files / "config.json").exists():
        raise ShardfsError(errno.ENOENT, f"{job.files} has no config.json; pass config=")
    if given is None or isinstance(given, (str, Path)):
        given = transformers.AutoConfig.from_pretrained(given or job.files)
    if getattr(given, "quantization_config", None):
        raise ShardfsError(
            errno.ENOTSUP,
            "the checkpoint is quantised, and transformers may rewrite such weights as it loads "
            f"them; take the tensors from shardfs.attach({str(job.path)!r})",
        )
    return given


def _on_meta(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return getattr(model_class, "from_config", model_class)(config)


def _choose_class(config: Any, given: Any) -> Any:
    if given is None:
        name = (config.architectures or ["AutoModel"])[0]
        given = getattr(transformers, name, None)
        if given is None:
            raise ValueError(f"this transformers has no {name}; pass the model's class")
    # An auto class wants a path to load from.
    return type(_on_meta(given, config)) if hasattr(given, "from_config") else given


def _main_dtype(stages: Stages) -> torch.dtype:
    """The config's own is out of date once the job has cast."""
    sizes = collections.Counter({torch.float32: 0})
    for stage in stages:
        for tensor in stage.values():
            if tensor.is_floating_point():
                sizes[tensor.dtype] += tensor.nbytes
    return sizes.most_common(1)[0][0]


def _describe(model: Any, job: Job) -> None:
    """Sets what from_pretrained takes from a model's folder."""
    model.name_or_path = model.config.name_or_path = str(job.files)
    if model.can_generate() and (job.files / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(job.files)


def _warn_of_copies(model: Any, stages: Stages) -> None:
    resident = {t.untyped_storage().data_ptr() for stage in stages for t in stage.values()}
    copies = {
        name: part.nbytes
        for name, parameter in model.named_parameters()
        if (part := local_part(parameter)).untyped_storage().data_ptr() not in resident
    }
    if size := sum(copies.values()):
        warnings.warn(
            f"transformers repacks or casts {_some(list(copies))}, so this process has its own "
            f"copy of {size:,} bytes",
            stacklevel=3,
        )
