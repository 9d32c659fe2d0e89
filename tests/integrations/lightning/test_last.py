"""`ckpt_path="last"`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from harness.proxy import CORRUPT_REPLY, Proxy
from lightning_async_ckpt import AsyncS3CheckpointIO
from tests.models import Hook, fit
from tests.support import job, stock_bytes

pytestmark = pytest.mark.filterwarnings("ignore")


def run(s3, *callbacks, **keywords):
    made = fit(
        AsyncS3CheckpointIO(f"{s3.url}/run", storage_options=s3.options), *callbacks, ckpt_path="last", **keywords
    )
    return made.ckpt_path and made.ckpt_path.removeprefix(f"{s3.url}/run/")


class Renamed(ModelCheckpoint):
    CHECKPOINT_NAME_LAST, FILE_EXTENSION = "{epoch}-newest", ".pt"


@pytest.mark.slow
@pytest.mark.parametrize("earlier_last", [False, True])
@pytest.mark.parametrize("filename", ["{step}", "e{epoch}/{step}"])
def test_a_kill_between_a_checkpoint_and_its_last_loses_nothing(s3, filename, earlier_last):
    run(s3, ModelCheckpoint(filename=filename, save_last=True), max_epochs=1)
    earlier = s3.read("run/last.ckpt")
    run(s3, ModelCheckpoint(filename=filename, save_last=True), max_epochs=2)
    s3.write("run/last.ckpt", earlier) if earlier_last else s3.delete("run/last.ckpt")
    assert run(s3, ModelCheckpoint(filename=filename, save_last=True)).endswith("step=8.ckpt")


def test_last_may_have_any_name(s3):
    assert [run(s3, Renamed(save_last=True), max_epochs=epochs) for epochs in (2, 3)] == [None, "epoch=1-newest.pt"]


def test_another_callbacks_files_are_not_last_but_the_warning_names_one(s3, caplog):
    run(s3, ModelCheckpoint(monitor="score"), max_epochs=1)
    assert run(s3, ModelCheckpoint(save_last=True), max_epochs=1) is None
    assert f"pass ckpt_path='{s3.url}/run/epoch=0-step=4.ckpt'" in caplog.text


def test_a_damaged_last_falls_back_past_a_file_of_weights_only(s3):
    def callbacks():
        weights = ModelCheckpoint(filename="weights", every_n_train_steps=5, save_weights_only=True)
        return ModelCheckpoint(filename="{step}", save_top_k=-1, save_last=True), weights

    run(s3, *callbacks(), max_epochs=2)
    s3.write("run/weights.ckpt", s3.read("run/weights.ckpt"))
    s3.flip_bit("run/last.ckpt")
    assert run(s3, *callbacks()) == "step=8.ckpt"


@pytest.mark.slow
def test_many_checkpoints_add_only_listing_pages(s3):
    def requests():
        s3.proxy.requests.clear()
        counted = []
        hook = Hook(on_train_start=lambda trainer: counted.append([r.operation for r in s3.proxy.requests]))
        assert run(s3, hook, ModelCheckpoint(save_last=True), max_epochs=2 + len(counts)) == "last.ckpt"
        return sum(operation != "List" for operation in counted[0])

    def add(steps):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda step: s3.write(f"run/epoch=0-step={step}.ckpt", stock_bytes({})), steps))

    counts = []
    run(s3, ModelCheckpoint(save_last=True), max_epochs=1)
    for steps in (range(100, 110), range(110, 300)):
        add(steps)
        counts.append(requests())
    assert counts[1] <= counts[0]


@pytest.mark.slow
def test_all_ranks_fall_back_when_one_reads_a_damaged_last(s3):
    config = {"plugin": {"url": s3.url}, "ckpt_path": "last", "trainer": {"strategy": "ddp", "devices": 2}}
    with job("train.py", 2, s3.env, **config) as first:
        first.succeed()
    config["trainer"]["max_epochs"] = 3
    with Proxy(s3.server) as second_node:
        second_node.spoil(lambda r: r.operation == "Get" and r.key == "last.ckpt", CORRUPT_REPLY)
        with job("train.py", 2, s3.env, endpoints={"1": second_node.server.endpoint}, **config) as again:
            again.succeed()
    assert [again.said("from", rank) for rank in (0, 1)] == [[f"{s3.url}/epoch=1-step=4.ckpt"]] * 2


def test_a_missing_checkpoint_is_named_as_it_was_given():
    with pytest.raises(FileNotFoundError, match=r"not found: gone.ckpt, which is /.*gone.ckpt"):
        AsyncS3CheckpointIO().load_checkpoint("gone.ckpt")
