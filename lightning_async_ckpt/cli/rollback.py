"""`rollback`."""

from argparse import Namespace

from .._util.units import format_duration
from ..errors import CheckpointError
from ..lineage import attempts, pulse, rollback
from ..lineage.record import Record
from ..storage import urls
from ..storage.access import Access
from ..storage.base import Store
from .output import Result
from .target import open_target, require_something
from .verify import require_sound

# Ray's list of the checkpoints that it rotates. Without it, Ray neither offers nor removes those from before.
RAYS_LIST = "checkpoint_manager_snapshot.json"


def run(arguments: Namespace) -> Result:
    store, folder = open_target(arguments.url)
    _refuse_live(store, folder)
    point = choose(store, folder, arguments)
    _refuse_live(store, folder)  # the check of a large checkpoint takes minutes
    write(store, folder, point.record)
    if listed := store.get(rays := urls.join(folder, RAYS_LIST)):
        store.put(f"{rays}.before-{point.record.attempt}", listed)
        store.delete([rays])
    url, step = point.found.url, point.saved.step
    text = f"The run in {folder} goes on from step {step}, at {url}, when you start its job again. Nothing is deleted."
    return Result({"url": folder, "step": step, "checkpoint": url}, text)


def choose(store: Store, folder: str, arguments: Namespace) -> rollback.Point:
    require_something(store, folder)
    point = rollback.find(store, folder, arguments.step)
    if arguments.verify:
        require_sound(store, point.found)
    return point


def write(store: Store, folder: str, record: Record) -> attempts.Claim:
    claim = attempts.Claim(Access().spec(folder), folder, record)
    claim.write(store, store.check(folder).exclusive_create)
    return claim


def _refuse_live(store: Store, folder: str) -> None:
    if beat := pulse.live(store, folder):
        raise CheckpointError(
            f"The run in {folder} is live, in process {beat.pid} on {beat.host}. Stop that job first, or fork the run. "
            f"A job that was killed counts as live for up to {format_duration(pulse.SILENT_AFTER)}."
        )
