"""LIGHTNING_ASYNC_CKPT. Every Trainer imports this module, so it imports nothing while the variable is off."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

_VARIABLE = "LIGHTNING_ASYNC_CKPT"
_RAY_HOOK = "RAY_RUNTIME_ENV_HOOK"
_OUR_HOOK = f"{__name__}.ray_runtime_env"
_EARLIER_HOOK = "_ASYNC_CKPT_EARLIER_RAY_HOOK"


def _is_plainly_off() -> bool:
    """A short cut that spares an import. `read_toggle` decides every other case."""
    suspects = [
        name for name in map(str.upper, os.environ) if name.startswith("LI") and ("SYN" in name or "CK" in name)
    ]
    return not suspects or (suspects == [_VARIABLE] and os.environ.get(_VARIABLE) in ("", "0", "false"))


def _is_on() -> bool:
    """Raises SettingsError for a misspelt name or value."""
    if _is_plainly_off():
        return False
    from ..settings import Settings, check_variable_names, read_toggle

    check_variable_names()
    return bool(read_toggle() and Settings.read())


def lightning_callbacks() -> list[Any]:
    """The `callbacks_factory` entry point."""
    is_on = _is_on()
    if not is_on and (_is_plainly_off() or _VARIABLE in os.environ):
        return []
    from ..integrations.lightning.callbacks.continuous import add_to_script
    from ..integrations.lightning.callbacks.installer import Adapt, Switch
    from ..settings import NEED_THE_VARIABLE, read_continuous

    # Without the variable itself, these do nothing for a Trainer that has no plugin, which is then told so.
    if not (is_on or any(map(os.environ.get, NEED_THE_VARIABLE))):
        return []
    adapters: list[Adapt] = []
    if "ray.train" in sys.modules:
        from ..integrations.ray.toggle import adapt

        adapters.append(adapt)
    if read_continuous():
        adapters.append(add_to_script)
    return [Switch(adapters)]


def fabric_callbacks() -> list[Any]:
    """The same entry point of Fabric."""
    if not _is_on():
        return []
    from ..integrations.lightning.callbacks.installer import FabricSwitch

    return [FabricSwitch()]


def at_startup() -> None:
    """Run by the package's .pth file if a variable is set: a Ray driver builds no Trainer, and has no other hook."""
    from ..errors import SettingsError
    from ..settings import read_toggle

    with suppress(SettingsError):  # the hook will raise it, where the script can see it
        if _VARIABLE in os.environ and not read_toggle():
            return
    if _VARIABLE in os.environ:
        from .import_hook import watch_imports

        watch_imports()
    earlier = os.environ.get(_RAY_HOOK)
    if earlier != _OUR_HOOK:
        if earlier:
            os.environ[_EARLIER_HOOK] = earlier
        os.environ[_RAY_HOOK] = _OUR_HOOK


def ray_runtime_env(runtime_env: Any) -> Any:
    """Run by `ray.init`. Carries the driver's variables to the workers."""
    if earlier := os.environ.get(_EARLIER_HOOK):
        module, _, name = earlier.rpartition(".")
        runtime_env = getattr(import_module(module), name)(runtime_env)
    _is_on()
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE)}
    from ..errors import SettingsError, redact

    if any(redact(value) != value for value in variables.values()):
        raise SettingsError(f"Ray would put the password in {_VARIABLE} on a command line. Use a credentials file.")
    runtime_env = runtime_env or {}
    runtime_env["env_vars"] = variables | (runtime_env.get("env_vars") or {})
    return runtime_env
