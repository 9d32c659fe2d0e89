"""Keeping by time, over months of a run whose clocks the test holds."""

from datetime import timedelta
from itertools import pairwise

import pytest

from lightning_async_ckpt.checkpointer.policies.policy import Policy
from lightning_async_ckpt.errors import SettingsError
from lightning_async_ckpt.lineage.line import Line, Saved
from lightning_async_ckpt.lineage.milestones import KeepEvery, Period
from lightning_async_ckpt.lineage.record import Record

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
TIERS = "1h for 1d, 1d for 30d"


class Run:
    """A step takes a minute, and every twentieth is saved."""

    def __init__(self):
        self.record, self.files, self.step = Record(), {}, 0

    def job(self, hours, every=TIERS, clock_error=0.0, jump=0.0, is_offline=False):
        rule = KeepEvery.parse(every) if every else KeepEvery()
        # While the store is down, a job sees only the newest state, in its tier.
        line = Line(self.record, list(self.files.values())[-1 if is_offline else 0 :])
        record = line.claim(2, rule.steps, rule.periods, 1e9 + self.step * 60 + clock_error, is_offline)
        self.record = Record.decode(record.encode(), "record")
        for _ in range(round(hours * 3)):
            self.step += 20
            name, taken = line.name_for(self.step), 1e9 + self.step * 60 + clock_error + jump
            self.files[name] = Saved(name, self.step, line.attempt, taken)
            for obsolete in line.commit(name, self.step, 2, taken):
                del self.files[obsolete]
        return {saved.step / 60 for saved in self.files.values()}  # in hours


def expected(hours):
    days = [24 * day for day in range(1, hours // 24 + 1)]
    return {*days[-30:], *range(hours - 23, hours + 1), (hours * 60 - 20) / 60}


def test_hourly_ones_stay_for_a_day_and_daily_ones_for_a_month():
    assert Run().job(33 * 24 + 5) == expected(33 * 24 + 5)


def test_restarts_on_nodes_with_wrong_clocks_change_nothing():
    run = Run()
    for number in range(90):
        kept = run.job(2 / 3, clock_error=(0, 30 * YEAR, -30 * YEAR, 1801)[number % 4])
    assert kept == expected(60)


@pytest.mark.parametrize("jump", [10 * YEAR, -10 * YEAR])
def test_a_clock_that_jumps_within_a_job_costs_one_milestone_at_most(jump):
    run = Run()
    before = run.job(60)
    assert len({hour for hour in before if hour.is_integer()} - run.job(2 / 3, jump=jump)) <= 1
    assert {24, 48} <= (kept := run.job(30))
    assert max(b - a for a, b in pairwise(sorted(hour for hour in kept if hour > 68))) == pytest.approx(1)


@pytest.mark.parametrize("later", [None, "1h for 2h", 100_000])
def test_a_start_without_the_earlier_rule_keeps_its_milestones(later):
    run = Run()
    milestones = {hour for hour in run.job(50) if hour.is_integer()}
    assert len(milestones) == 25 and run.job(30, later) > milestones < run.job(30)


@pytest.mark.parametrize("every", [TIERS, "6h", 600])
@pytest.mark.parametrize("is_rule_forgotten", [False, True])
def test_a_start_while_the_store_is_down_loses_no_milestone(every, is_rule_forgotten):
    def hours_kept(is_offline):
        run = Run()
        run.job(30, every), run.job(20, every)
        run.job(1 / 3, None if is_rule_forgotten and every != 600 else every, is_offline=is_offline)
        return {hour for hour in run.job(2, every) if hour <= 50 and hour.is_integer()}

    online, offline = hours_kept(False), hours_kept(True)
    assert len(offline) >= 5 and offline >= (online - {27, 28} if is_rule_forgotten else online)


def test_a_duration_alone_keeps_its_milestones_for_good_beside_those_by_steps():
    run = Run()
    run.job(7, "5h, 660 steps")
    assert run.job(16, "5h, 660 steps") == {5, 10, 11, 15, 20, 22, 23, (23 * 60 - 20) / 60}


def test_a_record_from_before_there_were_periods_opens():
    text = (
        '{"format": 1, "attempt": 2, "owner": "o", "host": "h", "line": 0, "start": null, "keep_every": 5, '
        '"milestones": {"continuous-5.ckpt": 1}, "damaged": {}, "experiment": {}}'
    )
    assert Record.decode(text, "record") == Record(2, "o", "h", keep_every=5, milestones={"continuous-5.ckpt": 1})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((typed, KeepEvery(1000)) for typed in (1000, "1000", "1_000 steps")),
        *((typed, KeepEvery(None, (Period(6 * HOUR),))) for typed in ("6h", timedelta(hours=6), " '6 Hours'\n")),
        *(
            (typed, KeepEvery(None, (Period(HOUR, 24), Period(DAY, 30))))
            for typed in (TIERS, "1d for 30d;1h for 24h", "Hourly for a day, and daily for a month")
        ),
        ("none", None),
    ],
)
def test_keep_every_as_people_type_it(typed, meant):
    assert Policy.read(keep_every=typed).keep_every == meant


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (0, "is zero"),
        (0.5, "no unit"),
        (True, "not a number"),
        ("10,000", "is zero"),
        ("1,500", "two numbers of steps"),
        ("1h for 30", "30 has no unit"),
        ("1d for 1h", "1h is shorter than 1d"),
        ("1h for 1m0nth", "'nth' is no unit"),
        (timedelta(0), "is zero"),
    ],
)
def test_a_meaningless_keep_every_is_refused_with_the_cause(typed, cause):
    with pytest.raises(SettingsError, match=f"keep_every=.*{cause}"):
        Policy.read(keep_every=typed)
