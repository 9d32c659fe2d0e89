"""`fork`."""

from argparse import Namespace

from ..commit.copies import copy_checkpoint
from ..errors import CheckpointError
from ..lineage import fork
from ..storage import urls
from .output import Result, progress_bar
from .rollback import choose, write
from .target import open_target


def run(arguments: Namespace) -> Result:
    (source, folder), (store, new_folder) = open_target(arguments.url), open_target(arguments.new_url)
    fork.check_vacant(store, new_folder)
    point = choose(source, folder, arguments)
    if urls.is_within(new_folder, point.found.url):
        raise CheckpointError(f"{new_folder} lies inside the checkpoint. Give the fork a folder of its own.")
    claim = write(store, new_folder, fork.record_for(store, new_folder, point))
    url, step = urls.join(new_folder, point.saved.name), point.saved.step
    with progress_bar("Copying", point.found.size) as bar:
        copy_checkpoint(source, point.found, store, url, bar.update)
    claim.check(store)
    text = f"A job that is given {new_folder} goes on from step {step}, at {url}. The run in {folder} is unchanged."
    return Result({"url": new_folder, "step": step, "checkpoint": url, "source": point.found.url}, text)
