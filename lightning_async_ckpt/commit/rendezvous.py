"""How the ranks of one save agree on its folder and its outcome, through storage alone.

Each rank stores its files and then a receipt. Rank 0 commits once it has read every receipt, and
then deletes them: a receipt that vanishes means "committed". A file named `failed` means the opposite.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress

from ..errors import CheckpointError, CorruptCheckpointError, NotFiniteError, OvertakenError
from ..format import styles
from ..format.manifest import Manifest, Shard
from ..format.stamp import Stamp
from ..storage import urls
from ..storage.base import Features, Store
from ..storage.retry import Retry
from . import in_place, pointer
from .patience import Grace, Patience
from .receipts import FAILED, RECEIPT, Receipt, ranks_among

Turn = Callable[[], AbstractContextManager[bool]]
"""Held while a path changes. It gives False if a newer save has overtaken this one and must stay there."""


class PeerFailedError(CheckpointError):
    """The save failed on another rank, and can never commit."""

    kind: type[CheckpointError] = CheckpointError


_VERDICTS = {kind.__name__: kind for kind in (NotFiniteError, OvertakenError)}


def kind_of(error: Exception) -> type[CheckpointError]:
    """As which error every rank's training hears of it. Training acts on these verdicts, and raises all others."""
    return error.kind if isinstance(error, PeerFailedError) else _VERDICTS.get(type(error).__name__, CheckpointError)


def name_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


class Rendezvous:
    def __init__(
        self, store: Store, features: Features, url: str, stamp: Stamp, shard: Shard, commit_id: str | None = None
    ) -> None:
        """A `commit_id` takes the place of the save's id in all names, for a second try at committing it."""
        self._id = commit_id or stamp.save_id
        self._store, self._features, self._url, self._stamp, self._shard = store, features, url, stamp, shard
        self._style = styles.STYLES[shard.style]
        self.awaited: str | None = None  # whom it waits for just now
        self.total_size = 0  # once rank 0 has every receipt
        self._room = urls.join(url, urls.BOOKKEEPING, self._id)
        self._claim = styles.claim_on(url, shard.tag)
        self._receipt = urls.join(self._room, f"{RECEIPT}{shard.rank}")
        self._failure = urls.join(self._room, FAILED)
        self._follower_pause = 1 + shard.world_size / 256
        self._may_commit = False  # whether a commit could still happen without this rank
        self._all_have_heard_at = 0.0
        self._is_in_place = False

    def choose_folder(self) -> str:
        """The plain place if nothing has used it, or else a fresh name. Every rank gets the same answer.

        The plain place is the tag, or "" where the files lie in place.
        """
        store, style, save_id = self._store, self._style, self._id
        plain, fresh = styles.HERE if style.in_place else self._shard.tag, styles.fresh_folder(self._shard.tag, save_id)
        if not ((style.has_tags or style.in_place) and self._features.exclusive_create):
            return fresh
        decision, place = urls.join(self._room, styles.DECISION), "" if style.in_place else plain
        if (chosen := store.get(decision)) is None:
            # The claim shuts out other jobs; the decision, written once, binds this job's ranks.
            store.create(self._claim, save_id.encode())
            free = store.get(self._claim) == save_id.encode() and all(
                urls.name(entry.url).startswith(urls.BOOKKEEPING)
                for entry in store.children(urls.descend(self._url, place))
            )
            store.create(decision, (plain if free else fresh).encode())
            chosen = store.get(decision)
        folder = place if chosen == plain.encode() else fresh
        self._is_in_place = not folder
        return folder

    def check_claim(self) -> None:
        """Before each file becomes visible: in place, it must not replace that of a save which has committed since."""
        if self._is_in_place:
            in_place.require_claim(self._store, self._url, self._id)

    def hand_in(self, receipt: Receipt) -> None:
        if self._shard.rank:
            self._may_commit = True
            # It has a manifest where a restarted uploader repeats this step.
            if not any(map(self._manifest_in, self._places(receipt))):
                self._store.put(self._receipt, receipt.encode())

    def _manifest_in(self, folder: str) -> Manifest | None:
        """If it is this save's."""
        with suppress(CorruptCheckpointError):
            manifest = Manifest.read(self._store, urls.descend(self._url, folder))
            return manifest if manifest and manifest.stamp.save_id == self._stamp.save_id else None
        return None

    def _places(self, receipt: Receipt) -> list[str]:
        """Where this save's files are after its commit."""
        return [receipt.folder, ""] if self._style.in_place and receipt.folder else [receipt.folder]

    def settle(self, receipt: Receipt, grace: Grace = lambda: None, turn: Turn = lambda: nullcontext(True)) -> None:
        """Return once the save is committed, or its path has gone to a newer one."""
        patience = Patience(self._store, self._url, self._id, self._shard.rank, receipt.patience, grace)
        if self._shard.rank:
            self._follow(patience)
        else:
            self._lead(receipt, patience, turn)

    def _committed(self, own: Receipt) -> tuple[Manifest, str] | None:
        """The manifest and the current folder, if an uploader that has died since got as far as the commit."""
        for folder in self._places(own):
            manifest = self._manifest_in(folder)
            if manifest and (
                not self._shard.move_pointer or self._style.current_folder(self._store, self._url) == folder
            ):
                return manifest, folder
        return None

    def _assemble(self, receipts: list[Receipt]) -> tuple[Manifest, Mapping[str, bytes], bytes | None]:
        """The manifest, the small files and the pointer."""
        self._check_agreement(receipts)
        shard, style, name = self._shard, self._style, receipts[0].folder
        folder, indexes = urls.descend(self._url, name), [receipt.index for receipt in receipts]
        files = {name: file for receipt in receipts for name, file in receipt.files.items()}
        manifest = Manifest(self._stamp, shard.style, shard.tag, shard.world_size, files)
        manifest.check_present(folder, self._store.walk(folder))
        last = style.last_files(shard.root_files, indexes)
        content = style.pointer_to(name, indexes) if shard.move_pointer else None
        return manifest.closed_by(last), last or shard.root_files, content

    def _lead(self, own: Receipt, patience: Patience, turn: Turn) -> None:
        store, shard, url = self._store, self._shard, self._url
        if committed := self._committed(own):
            (manifest, current), self._may_commit = committed, True
        else:
            (manifest, small, content), current = self._assemble(self._collect(own, patience)), own.folder
        self.total_size = sum(file.size for file in manifest.files.values())
        is_staged, self._is_in_place = self._style.in_place and bool(current), not own.folder
        with turn() as is_newest:
            previous = None
            if not is_newest and own.folder:
                store.delete([urls.join(url, own.folder, name) for name in manifest.files])
                store.prune(urls.join(url, own.folder))
            elif is_newest and not committed:
                self.check_claim()
                if is_staged:
                    in_place.take_claim(store, url, self._id)
                self._may_commit = True
                previous = pointer.publish(store, url, own.folder, manifest, small, content)
            if is_newest and is_staged:
                in_place.move_in(store, url, own.folder, manifest, self._id)
            self._clear_room()
            if is_newest and (shard.move_pointer or previous is None or styles.tag_of(previous) != shard.tag):
                with suppress(CheckpointError):  # the save stands; `gc` finds what stays
                    pointer.retire(store, url, own.folder, manifest, previous)

    def _check_agreement(self, receipts: list[Receipt]) -> None:
        own = receipts[0]
        if others := [rank for rank, receipt in enumerate(receipts) if receipt.step != own.step]:
            raise CheckpointError(
                f"{name_ranks(others)} saved step {receipts[others[0]].step} where rank 0 saved step {own.step}, so a "
                "rank has skipped a save. Every rank must make the same saves, in the same order."
            )
        if any(receipt.folder != own.folder for receipt in receipts):
            raise CheckpointError("the ranks chose different folders. Do they all reach the same store?")
        names = Counter(name for receipt in receipts for name in receipt.files) + Counter(list(self._shard.root_files))
        if self._style.in_place and (twice := [name for name, count in names.items() if count > 1]):
            raise CheckpointError(f"{twice[0]} was given twice. Each file must come from one rank.")

    def _collect(self, own: Receipt, patience: Patience) -> list[Receipt]:
        receipts = {0: own}
        with ThreadPoolExecutor(16) as pool:
            for _ in patience.polls(0.02, 0.25):
                new = [rank for rank in self._ranks_present() if rank not in receipts]
                fetched = pool.map(lambda rank: self._store.get(urls.join(self._room, f"{RECEIPT}{rank}")), new)
                receipts |= {rank: Receipt.decode(data) for rank, data in zip(new, fetched, strict=True) if data}
                if len(receipts) == self._shard.world_size:
                    self.awaited = None
                    return [receipts[rank] for rank in sorted(receipts)]
                missing = [rank for rank in range(self._shard.world_size) if rank not in receipts]
                self.awaited = name_ranks(missing)
        raise self._timeout(missing, patience.seconds)

    def _ranks_present(self) -> list[int]:
        names = [urls.name(entry.url) for entry in self._store.children(self._room)]
        if FAILED in names:
            self._raise_if_failed()
        return ranks_among(names)

    def _follow(self, patience: Patience) -> None:
        # The more ranks, the rarer their looks, so that together they never press the store.
        self.awaited = "rank 0's commit"
        first_pause = 0.02 + self._shard.world_size / 256
        for _ in patience.polls(first_pause, self._follower_pause):
            waiting = self._store.exists(self._receipt)
            self._raise_if_failed()
            if not waiting:
                return
        present = self._ranks_present()
        raise self._timeout(
            [rank for rank in range(1, self._shard.world_size) if rank not in present] or [0], patience.seconds
        )

    def _raise_if_failed(self) -> None:
        if data := self._store.get(self._failure):
            failure = json.loads(data)
            self._may_commit &= not failure["final"]
            error = PeerFailedError(f"rank {failure['rank']} reports: {failure['reason']}")
            error.kind = _VERDICTS.get(failure.get("kind"), CheckpointError)
            raise error

    def _timeout(self, ranks: list[int], seconds: float) -> CheckpointError:
        return CheckpointError(
            f"{name_ranks(ranks)} did not finish within {seconds:g} s. "
            "Look in that rank's log; if it is only slow, raise commit_timeout."
        )

    def _clear_room(self) -> None:
        store = self._store
        store.delete([entry.url for entry in store.walk(self._room)])
        if store.get(self._claim) == self._id.encode():
            store.delete([self._claim])
        store.prune(self._room)
        if not store.walk(urls.parent(self._room)):
            store.prune(urls.parent(self._room))

    def withdraw(self, error: Exception, stored: list[str]) -> bool:
        """Tell the other ranks of a failure, and delete this rank's files if no commit can need them.

        Returns whether the store took the news; if it did not, the save can still be tried again.
        """
        store = self._store.with_retry(Retry(5))
        with suppress(CheckpointError):
            if not isinstance(error, PeerFailedError):
                failure = {"rank": self._shard.rank, "reason": str(error), "final": not self._may_commit}
                store.put(self._failure, json.dumps(failure | {"kind": kind_of(error).__name__}).encode())
            self._all_have_heard_at = time.monotonic() + 2 * self._follower_pause + 1
            if not self._may_commit:
                is_taken_over = self._is_in_place and not in_place.holds_claim(store, self._url, self._id)
                store.delete([self._receipt, *(() if is_taken_over else stored)])
            return True
        return False

    def erase(self) -> None:
        """After `withdraw`, where the job is gone and the path was this save's alone: leave nothing there."""
        time.sleep(max(0.0, self._all_have_heard_at - time.monotonic()))
        store = self._store.with_retry(Retry(5))
        with suppress(CheckpointError):
            files = [entry.url for entry in store.walk(self._url)]
            only_notes = all(urls.is_inside(file, urls.parent(self._room)) for file in files)
            is_committed = urls.join(self._url, self._style.pointer) in files  # by the next attempt, from the tiers
            if (self._shard.rank == 0 and not (self._may_commit or is_committed)) or only_notes:
                store.delete(files)
                store.prune(self._url)
