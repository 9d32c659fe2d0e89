"""What a run's checkpoints are called, and who hears of them."""

from collections.abc import Iterable, Sequence

from ..core.saver import Saver
from ..core.ticket import Ticket
from ..errors import SettingsError
from ..format import catalog
from ..lineage import listing
from ..lineage.attempts import Claim
from ..lineage.line import Line, Saved
from ..lineage.record import Record
from ..settings import VARIABLE, Place, Settings
from ..storage.base import Store
from .policies.policy import Policy


class Series:
    """`continuous-<step>.ckpt` in one folder, rotated by `keep`. Ray has a subclass.

    With `splits_folds`, each further model that this process fits gets a folder of its own below `folder`.
    """

    is_rotated = True  # if not, removing old checkpoints is the framework's job
    is_disposable = False  # whether a save is useless once the process that made it has gone

    def __init__(self, folder: str, splits_folds: bool = False) -> None:
        self.folder, self.splits_folds = folder, splits_folds

    @classmethod
    def at(cls, saver: Saver, place: Place | None, owner: str, default: Place | None = None) -> "Series":
        """At the script's `place`, else at the `default` or the saver's URL. Errors name the `owner`."""
        url = saver.settings.url
        if not (found := place or default or url):
            raise SettingsError(f"{owner} has no directory. Give it one, or put a URL in {VARIABLE}.")
        return cls(saver.access.locate(found), splits_folds=not place and bool(url) and url == Settings.read().url)

    def owns(self, name: str) -> bool:
        """`name` is relative to the run's folder."""
        return bool(catalog.CONTINUOUS.fullmatch(name))

    def name_for(self, line: Line, step: int, may_be_taken: bool) -> str:
        """The same on every rank."""
        return line.name_for(step, may_be_taken)

    def saved_in(self, store: Store, folder: str, record: Record) -> list[Saved]:
        return listing.saved_in(store, folder, record)

    def other_checkpoints(self, folder: str) -> Iterable[str]:
        """On rank 0: what to resume from if the run has no checkpoint of its own."""
        return ()

    def after_claim(self, line: Line, claim: Claim, policy: Policy) -> None:
        """On every rank, when the first step begins."""

    def after_resume(self, resumed: str, line: Sequence[str]) -> None:
        """On every rank. `line` has the run's good checkpoints, newest first."""

    def after_save(self, url: str, ticket: Ticket | None) -> None:
        """On every rank, when a save for the store has been handed to the uploader."""

    def after_last_commit(self) -> None:
        """On every rank."""
