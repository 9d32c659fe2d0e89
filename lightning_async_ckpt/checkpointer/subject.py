"""What only an adapter knows of the job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.ticket import Ticket

Extras = dict[str, Any]
"""What a checkpoint holds beside the trained state."""

Options = dict[str, Any]
"""Fields of `SaveOptions`."""

Save = Callable[[str, Extras, Options], Ticket | None]
"""On every rank: collect the state, and save it at a URL. It returns this rank's ticket, if it stores anything."""


@dataclass(frozen=True, slots=True)
class Subject:
    """The modules, optimizers and schedulers are asked for anew each time, since frameworks replace them."""

    save: Save
    modules: Callable[[], Sequence[Any]]
    optimizers: Callable[[], Sequence[Any]]
    schedulers: Callable[[], Sequence[Any]]
    earlier_runs: Mapping[str, int]  # by folder, how many other runs this process has finished there
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    searched: frozenset[str] = frozenset()  # settings that the script does not choose, and so cannot change
    keys: Sequence[str] = ()  # of the modules, if the script's dictionary of state names them
