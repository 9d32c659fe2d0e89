import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_async_ckpt.core.ledger import Ledger
from lightning_async_ckpt.uploader.scheduler import Scheduler, Stage


class World:
    """A callback that keeps its newest checkpoint, the ledger, and a store behind the real scheduler."""

    def __init__(self):
        self.ledger, self.scheduler = Ledger(itertools.count(1)), Scheduler()
        self.work, self.store, self.unheard = {}, set(), []
        self.kept, self.holds, self.needed, self.any_failed = None, [], {}, False

    def send(self):
        for removal in self.ledger.take_removals()[0]:
            self.work[removal.op] = ("remove", removal.url)
            self.unheard += [(op, "dropped") for op in self.scheduler.add(removal.op, Stage.COMMIT, removal.after)]

    def save(self, url, supersede):
        for op in self.ledger.replaced_by(url, "series") if supersede else ():
            assert self.work[op][1] != "bystander"
            self.unheard += [(dropped, "dropped") for dropped in self.scheduler.supersede(op)]
        self.write(url, "series")
        previous, self.kept = self.kept, url
        if previous not in (None, url):
            self.ledger.remove(previous)
            self.send()

    def write(self, url, series=None):
        self.work[op := self.ledger.new_op()] = ("save", url)
        self.ledger.write(op, url, series)
        self.scheduler.add(op, Stage.COMMIT)

    def hold(self):
        self.holds.append(hold := self.ledger.hold())
        self.needed[hold] = self.kept

    def release(self):
        self.ledger.release(hold := self.holds.pop(0))
        del self.needed[hold]
        self.send()

    def run_one(self, succeeds):
        if (op := self.scheduler.take(Stage.COMMIT)) is None:
            return
        action, url = self.work[op]
        had_one = bool(self.store - {"bystander"})
        if succeeds and action == "remove":
            self.store.discard(url)
            assert not had_one or self.store - {"bystander"}, "the only checkpoint was removed"
        elif succeeds:
            self.store.add(url)
        self.any_failed |= not succeeds
        self.unheard.append((op, "committed" if succeeds else "failed"))
        self.unheard += [(dropped, "dropped") for dropped in self.scheduler.finish(op, succeeds)]

    def poll(self):
        while self.unheard:
            self.ledger.end(*self.unheard.pop(0))
            self.send()


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(["save", "supersede", "bystander", "hold", "release", "run", "run", "fail", "poll"])))
def test_any_order_of_events_keeps_a_checkpoint_and_ends_with_the_right_one(actions):
    world = World()
    for number, action in enumerate(actions):
        if action in ("save", "supersede"):
            world.save(f"step={number}", action == "supersede")
        elif action == "bystander":
            world.write("bystander")
        elif action == "hold":
            world.hold()
        elif action == "release" and world.holds:
            world.release()
        elif action in ("run", "fail"):
            held = set(world.needed.values()) & world.store
            world.run_one(action == "run")
            assert held <= world.store, "a file went while something needed it"
        elif action == "poll":
            world.poll()
    while world.holds:
        world.release()
    while len(world.scheduler) or world.unheard:
        world.run_one(True)
        world.poll()
    if not world.any_failed:
        assert world.store == {world.kept, "bystander" in actions and "bystander"} - {None, False}


def test_a_held_removal_is_void_once_its_path_is_written_again():
    ledger = Ledger(itertools.count(1))
    hold, removal = ledger.hold(), ledger.remove("x")
    ledger.write(ledger.new_op(), "x")
    ledger.release(hold)
    assert ledger.take_removals() == ([], [removal])


def test_a_removal_can_wait_for_the_link_that_still_shows_its_file():
    ledger = Ledger(itertools.count(1))
    hold = ledger.hold()
    ledger.write(save := ledger.new_op(), "new")
    ledger.remove("old")
    assert ledger.take_removals() == ([], [])
    assert ledger.link(link := ledger.new_op(), "last", "new") == save
    ledger.release(hold, after_last_write=True)
    assert [removal.after for removal in ledger.take_removals()[0]] == [link]
