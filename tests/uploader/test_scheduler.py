from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_async_ckpt.uploader.scheduler import Scheduler, Stage


@settings(max_examples=500)
@given(st.data())
def test_any_order_of_events_keeps_the_rules(data):
    scheduler, kinds, after, running, ended, committed = Scheduler(), {}, {}, {}, {}, []

    def end(ops, state):
        for op in ops:
            assert op not in ended and op not in running.values()
            ended[op] = state

    def start(stage):
        if stage not in running and (op := scheduler.take(stage)) is not None:
            running[stage] = op
            if stage == Stage.COMMIT:
                assert all(earlier in ended for earlier in kinds if earlier < op)
                assert after[op] is None or ended[after[op]] == "committed"

    def finish(stage, succeeds):
        op = running.pop(stage)
        if succeeds and stage != Stage.COMMIT:
            scheduler.advance(op)
        else:
            end([op], "committed" if succeeds else "failed")
            committed.extend([op] * succeeds)
            end(scheduler.finish(op, succeeds), "dropped")

    for action in data.draw(
        st.lists(st.sampled_from(["file", "shard", "remove", "start", "finish", "supersede"]), max_size=60)
    ):
        op = len(kinds)
        if action in ("file", "shard", "remove"):
            after[op] = data.draw(st.sampled_from([None, *kinds])) if action == "remove" else None
            kinds[op] = action
            first = Stage.COMMIT if action == "remove" else data.draw(st.sampled_from([Stage.SPILL, Stage.UPLOAD]))
            end(scheduler.add(op, first, after[op], action == "file"), "dropped")
        elif action == "start":
            start(data.draw(st.sampled_from(Stage)))
        elif action == "finish" and running:
            finish(data.draw(st.sampled_from(sorted(running))), data.draw(st.booleans()))
        elif action == "supersede" and kinds:
            end(scheduler.supersede(data.draw(st.sampled_from(list(kinds)))), "dropped")
    while len(scheduler):
        for stage in Stage:
            start(stage)
        assert running, "stuck"
        finish(min(running), True)
    assert set(ended) == set(kinds) and committed == sorted(committed)


def test_a_commit_that_waits_holds_up_no_upload():
    scheduler = Scheduler()
    for op in (1, 2):
        scheduler.add(op, Stage.UPLOAD)
    scheduler.advance(scheduler.take(Stage.UPLOAD))
    assert (scheduler.take(Stage.COMMIT), scheduler.take(Stage.UPLOAD)) == (1, 2)
