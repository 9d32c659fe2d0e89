"""The keywords that every adapter takes for its continuous checkpoints."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from lightning_async_ckpt._util import parsers
from lightning_async_ckpt._util.parsers import option
from lightning_async_ckpt._util.reporting import log
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.lineage.milestones import KeepEvery
from lightning_async_ckpt.settings import POLICY_VARIABLES, VARIABLE, Place, RunKeywords, Settings, check_variable_names

_DTYPES = {"float32": "fp32 float", "float16": "fp16 half", "bfloat16": "bf16"}
_DTYPE_NAMES = {alias: name for name, aliases in _DTYPES.items() for alias in (name, *aliases.split())}
_SERVES = {"publish_interval": "publish", "publish_dtype": "publish", "watch_endpoint": "watch"}


def _dtype(value: Any) -> str:
    if (name := str(value).lower().removeprefix("torch.")) not in _DTYPE_NAMES:
        raise ValueError
    return _DTYPE_NAMES[name]


def _endpoint(value: Any) -> str:
    parts = urlsplit(text := str(value) if "://" in str(value) else f"http://{value}")
    if parts.scheme != "http" or not parts.hostname or parts.port == 0 or parts.username or parts.path.strip("/"):
        raise ValueError
    return text.rstrip("/")


_SHARE = parsers.number(float, math.ulp(0), math.nextafter(1, 0), "a share between 0 and 1, such as 0.01")
_MILESTONES = "a whole number of steps, a duration such as '6h', or rules such as '1h for 1d, 1d for 30d'"
_COUNT = parsers.number(int, 1, math.inf, "a whole number from 1")


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise SettingsError(f"{name}={count!r} is not valid. Give a whole number from 1.")


@dataclass(frozen=True, slots=True)
class Policy:
    """Build it with `Policy.read`. Times are in seconds. docs/reference/settings.md describes each field."""

    overhead: float = option(0.01, _SHARE)
    upload_interval: float = option(60.0, parsers.SECONDS)
    keep: int = option(2, _COUNT)
    keep_every: KeepEvery | None = option(None, parsers.optional((KeepEvery.parse, _MILESTONES)))  # noqa: RUF009
    allow_changes: bool = option(False, parsers.FLAG)
    hang_timeout: float | None = option(None, parsers.optional(parsers.DURATION))
    publish: str | None = option(None, parsers.optional(parsers.PLACE))
    publish_interval: float = option(600.0, parsers.DURATION)
    publish_dtype: str | None = option(None, parsers.optional((_dtype, " or ".join(map(repr, _DTYPES)))))
    watch: str | None = option(None, parsers.optional(parsers.choice("aws", "gcp", "azure")))
    watch_endpoint: str | None = option(None, parsers.optional((_endpoint, "an address such as http://127.0.0.1:1338")))
    given: frozenset[str] = field(default=frozenset(), compare=False)  # by a keyword or a variable

    @classmethod
    def read(cls, **keywords: Any) -> "Policy":
        """From these keywords, or else from `LIGHTNING_ASYNC_CKPT_*` variables, or else the defaults."""
        check_variable_names()
        parsers.check_keywords(keywords, list(_PARSERS))
        variables = parsers.read_variables(_PARSERS, VARIABLE)
        chosen = {name: value for name, value in keywords.items() if value is not None}
        values = variables | {name: parsers.parse(_PARSERS[name], value, name) for name, value in chosen.items()}
        for name, served in _SERVES.items():
            if variables.get(name) and not values.get(served):
                log.warning("%s_%s has no effect without %s_%s.", VARIABLE, name.upper(), VARIABLE, served.upper())
        return cls(**values, given=frozenset(values))


_PARSERS = parsers.of_options(Policy)


def split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the policy, and those of the settings."""
    parsers.check_keywords(keywords, list(RunKeywords.__annotations__))
    own = {name: value for name, value in keywords.items() if name in _PARSERS and value is not None}
    return own, {name: value for name, value in keywords.items() if name not in _PARSERS}


def read_policy_and_settings(url: Place | None, keywords: Mapping[str, Any]) -> tuple[Policy, Settings]:
    own, settings = split(keywords)
    return Policy.read(**own), Settings.read(url=url, **settings)


def warn_of_idle_variables(cure: str) -> None:
    """For a script that makes no continuous run."""
    if idle := [name for name in POLICY_VARIABLES if os.environ.get(name)]:
        log.warning("%s has no effect without continuous checkpoints. %s", " and ".join(idle), cure)
