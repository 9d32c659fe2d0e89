"""What the Trainer's own load lets pass without a word."""

import json
from pathlib import Path
from typing import Any

from lightning_async_ckpt.errors import CorruptCheckpointError
from lightning_async_ckpt.format.styles import LATEST

from .writers import TRAINER_STATE


def read_state(folder: Path, url: str) -> dict[str, Any]:
    """Of a local copy. Another program's folder has no manifest, so its files must at least belong together."""
    names = [path.name for path in folder.iterdir()]
    found = {
        "optimizer": any(name.startswith("optimizer") or name == LATEST for name in names),
        "scheduler": "scheduler.pt" in names or LATEST in names,
        "RNG state": any(name.startswith("rng_state") for name in names),
    }
    if any(found.values()) and (missing := [part for part, is_there in found.items() if not is_there]):
        raise CorruptCheckpointError(f"{url} is not whole: it has no file for the {missing[0]}.")
    try:
        state: dict[str, Any] = json.loads((folder / TRAINER_STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise CorruptCheckpointError(f"{url} is not whole: its {TRAINER_STATE} is missing or cut short.") from None
    return state


def load_converted(model: Any, folder: Path, result: Any) -> Any:
    """Some models, such as Mixtral, are saved under other names than they have, which only `from_pretrained` maps back.

    `result` is that of the Trainer's `load_state_dict`, which has then left those weights as they were.
    """
    if not (result.missing_keys and result.unexpected_keys and hasattr(model, "from_pretrained")):
        return result
    return model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict(), strict=False)
