"""What it takes to make a model's folder from a checkpoint. It is kept in the run's record."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import torch

from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.errors import redact

MODEL_KEYS = ("state_dict", "model", "module")
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
OUTSIDE = "outside."  # the prefix of a trained weight that is no part of the Hugging Face model

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "FullyShardedDataParallel", "_FabricModule"}
_WRAPPED = re.compile(r"\b(_orig_mod|_forward_module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_SECRET = re.compile(
    r"^token$|(^|_)((hf|hub|auth|access|api)_?(token|key)|secret|password|credentials?|storage_options)($|_(?!ids?$))",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Model:
    key: str | None = None  # in the script's dictionary of state
    has_own_module: bool = False  # so a name's leading `module.` is not DDP's
    prefix: str = ""  # of the Hugging Face model, if that is a part of what is trained
    outside: list[str] = field(default_factory=list)  # what is trained beside it
    tied: list[str] = field(default_factory=list)  # names that `from_pretrained` fills by itself
    adapter: dict[str, str] | None = None  # PEFT's name for each of its weights, with `{}` for a layer's number
    files: dict[str, str] = field(default_factory=dict)  # such as config.json

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str | None) -> "Model | None":
        known = cls.__dataclass_fields__
        return cls(**{name: value for name, value in json.loads(text).items() if name in known}) if text else None

    def rename(self, stored: str) -> str | None:
        """A weight's name in the model's folder, or None if it has no place there."""
        name = _WRAPPED.sub("", stored)
        name = name if self.has_own_module else name.removeprefix("module.")
        if not name.startswith(self.prefix):
            is_flat = "_flat_param" in self.outside  # FSDP 1 may hide which ones are trained
            return OUTSIDE + name if is_flat or name in self.outside else None
        name = name.removeprefix(self.prefix)
        if self.adapter is None:
            return None if name in self.tied else name
        pattern = self.adapter.get(_NUMBER.sub("{}", name))
        return pattern and pattern.format(*_NUMBER.findall(name))


def describe(candidates: Sequence[Any], keys: Sequence[str]) -> Model:
    """Of the one that is called `model`, or else of the first that is trained. It reads no weight."""
    names: Sequence[str | None] = keys
    modules = dict(zip(names or [None], candidates, strict=False))
    ranked = sorted(modules, key=lambda key: (key not in MODEL_KEYS, not _is_trained(modules[key])))
    if not ranked:
        return Model()
    root = modules[ranked[0]]
    while type(root).__name__ == "OptimizedModule" or _is_a(root, *_WRAPPERS):
        root = root._orig_mod if type(root).__name__ == "OptimizedModule" else root.module
    plain = Model(ranked[0], "module" in dict(root.named_children()))
    found = list(_pretrained(root, ""))
    if len(found := [each for each in found if _is_trained(each[1])] or found) != 1:
        return plain
    try:
        return _with_config(plain, root, *found[0])
    except Exception as error:  # from the model's own code, and not worth the run
        log.warning("The model's config cannot be stored, so exported and published weights have none: %r", error)
        return plain


def _is_a(module: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(module).__mro__)


def _is_trained(module: torch.nn.Module, recurse: bool = True) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters(recurse))


def _pretrained(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    if _is_a(module, "PreTrainedModel", "PeftModel"):
        yield _WRAPPED.sub("", prefix), module
    else:
        for name, child in module.named_children():
            yield from _pretrained(child, f"{prefix}{name}.")


def _tensors(module: torch.nn.Module, prefix: str = "", recurse: bool = True) -> dict[str, torch.Tensor]:
    """Unlike `state_dict`, it makes no collective."""
    named = (each(prefix, recurse, remove_duplicate=False) for each in (module.named_parameters, module.named_buffers))
    return {_WRAPPED.sub("", name): tensor for name, tensor in chain.from_iterable(named)}


def _with_config(plain: Model, root: torch.nn.Module, prefix: str, model: Any) -> Model:
    trained = (_tensors(each, name, False) for name, each in root.named_modules() if _is_trained(each, False))
    outside = [name for name in chain.from_iterable(trained) if not name.startswith(prefix)]
    plain = replace(plain, prefix=prefix, outside=outside)
    if getattr(model, "peft_config", None):
        return _with_adapter(plain, model)
    name = next(kind.__name__ for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    files = {CONFIG: _as_json(json.loads(model.config.to_json_string()) | {"architectures": [name]})}
    if model.can_generate():
        files["generation_config.json"] = _as_json(json.loads(model.generation_config.to_json_string()))
    tensors, pairs = _tensors(model), getattr(model, "all_tied_weights_keys", {})
    tied = [name for name, source in pairs.items() if name in tensors and tensors[name] is tensors.get(source)]
    return replace(plain, tied=tied, files=files)


def _with_adapter(plain: Model, model: Any) -> Model:
    """PEFT chooses and renames empty stand-ins, which shows what it would do with the weights."""
    from peft import get_peft_model_state_dict

    is_wrapper = _is_a(model, "PeftModel")  # if not, `add_adapter` has changed the model in place
    (active,) = model.active_adapters if is_wrapper else model.active_adapters()
    stand_ins = {name: torch.empty(0) for name in _tensors(model)}
    embeddings = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    # Left to itself, it would ask the Hub whether the embeddings have changed.
    with_embeddings = hasattr(embeddings, "base_layer") and hasattr(embeddings, "lora_embedding_A")
    chosen = get_peft_model_state_dict(model, stand_ins, active, save_embedding_layers=with_embeddings)
    stored, start = {id(tensor): name for name, tensor in stand_ins.items()}, "" if is_wrapper else "base_model.model."
    if any(id(tensor) not in stored for tensor in chosen.values()):
        raise ValueError("this kind of adapter computes its weights as it is saved")
    names = {_NUMBER.sub("{}", stored[id(tensor)]): _NUMBER.sub("{}", start + name) for name, tensor in chosen.items()}
    config = model.peft_config[active].to_dict() | {"inference_mode": True}
    return replace(plain, adapter=names, files={ADAPTER_CONFIG: _as_json(config)})


def without_secrets(value: Any) -> Any:
    """A config keeps any keyword that it was made with."""
    if isinstance(value, Mapping):
        return {
            key: without_secrets(each)
            for key, each in value.items()
            if not (isinstance(each, str | Mapping) and _SECRET.search(str(key)))
        }
    if isinstance(value, list | tuple | set):
        return [without_secrets(each) for each in (sorted(value) if isinstance(value, set) else value)]
    return redact(value) if isinstance(value, str) else value


def _as_json(config: Mapping[str, Any]) -> str:
    return json.dumps(without_secrets(config), sort_keys=True)
