"""How LIGHTNING_ASYNC_CKPT reaches an unchanged script. Every Trainer imports this module, so it loads no framework."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..errors import SettingsError, redact
from ..settings import NEED_THE_VARIABLE, VARIABLE, Settings, check_variable_names, read_continuous, read_toggle

_RAY_HOOK = "RAY_RUNTIME_ENV_HOOK"
_OUR_HOOK = f"{__name__}.ray_runtime_env"
_EARLIER_HOOK = "_ASYNC_CKPT_EARLIER_RAY_HOOK"


def _is_on() -> bool:
    """Raises SettingsError for a misspelt name or value."""
    check_variable_names()
    return bool(read_toggle() and Settings.read())


def lightning_callbacks() -> list[Any]:
    """The `callbacks_factory` entry point."""
    # Without the variable itself, these do nothing for a Trainer that has no plugin, which is then told so.
    may_have_no_effect = VARIABLE not in os.environ and any(map(os.environ.get, NEED_THE_VARIABLE))
    if not (_is_on() or may_have_no_effect):
        return []
    from ..integrations.lightning.callbacks.continuous import add_to_script
    from ..integrations.lightning.callbacks.installer import Adapt, Switch

    adapters: list[Adapt] = []
    if "ray.train" in sys.modules:
        from ..integrations.lightning.ray.variable import adapt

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
    if VARIABLE in os.environ:
        with suppress(SettingsError):  # a hook will raise it, where the script can see it
            if not read_toggle():
                return
        from . import import_hook

        import_hook.install()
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
    variables = {name: value for name, value in os.environ.items() if name.startswith(VARIABLE)}
    if any(redact(value) != value for value in variables.values()):
        raise SettingsError(f"Ray would put the password in {VARIABLE} on a command line. Use a credentials file.")
    runtime_env = runtime_env or {}
    runtime_env["env_vars"] = variables | (runtime_env.get("env_vars") or {})
    return runtime_env
