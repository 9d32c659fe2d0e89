"""The work that a job loses in each failure, under one seeded schedule of notices, kills and lost nodes."""

import argparse
import json
import random
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from lightning_async_ckpt._util.units import parse_size

from .common import MB, plot_bars, print_table, store
from .contenders import CONTENDERS, control
from .nodes import NODES, cluster

KINDS = ("notice", "process killed", "node lost")


def schedule(seed, rounds, gap):
    """The seconds of training before each failure, its kind, and its node. Lost nodes take turns."""
    rng = random.Random(seed)
    failures = [(kind, number % NODES) for number in range(rounds) for kind in KINDS]
    rng.shuffle(failures)
    return [(gap * rng.uniform(0.5, 1.5), kind, node) for kind, node in failures]


def attempt(nodes, contender, arguments, seconds, kind, node):
    nodes.start(contender, *arguments)
    first = nodes.await_note("step")
    assert nodes.await_note("step", rank=1)["step"] == first["step"], "the ranks have resumed from different steps"
    time.sleep(max(0, first["time"] + seconds - time.time()))
    nodes.stop(kind, node)
    steps, excused = nodes.job.notes("step", 0), sum(note["excused"] for note in nodes.job.notes("excused", 0))
    return {
        "start": first["time"] - max(note["time"] for note in nodes.job.notes("fit")) - excused,
        "first": first["step"],
        "last": steps[-1]["step"],
        "steps": [after["time"] - before["time"] for before, after in pairwise(steps)],
    }


def run(contender, failures, arguments):
    with store(11 * MB, 100 * MB) as (url, _), cluster() as nodes:
        given = (f"{url}/run", arguments.size, arguments.budget)
        return [attempt(nodes, contender, given, *failure) for failure in (*failures, (0, "process killed", 0))]


def summarise(attempts, failures, baseline):
    """A `baseline` saves nothing. It gives the length of a step, and of a start that restores nothing."""
    step, start = mean(baseline[0]["steps"]), baseline[-1]["start"]
    repeated = [max(0, broken["last"] - again["first"]) * step for broken, again in pairwise(attempts)]
    restores = [again["start"] - start for again in attempts[1:]]
    lost = [sum(pair) for pair in zip(repeated, restores, strict=True)]
    steps = [seconds for one in attempts for seconds in one["steps"]]
    by_kind = {k: mean(cost for cost, (_, kind, _) in zip(lost, failures, strict=True) if kind == k) for k in KINDS}
    means = {"repeated": mean(repeated), "restore": mean(restores), "lost": mean(lost)}
    return by_kind | means | {"saving": 1 - step / mean(steps), "step": median(steps)}


def main():
    installed = [name for name in CONTENDERS if name != "DLRover" or find_spec("dlrover")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="128MiB")
    parser.add_argument("--budget", type=float, default=0.05, help="the share of training time that saves may cost")
    parser.add_argument("--gap", type=float, default=25, help="the mean seconds of training between failures")
    parser.add_argument("--rounds", type=int, default=2, help="failures of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=installed, default=installed)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="keep every timing in this file")
    arguments = parser.parse_args()
    failures = schedule(arguments.seed, arguments.rounds, arguments.gap)
    runs = {"control": run(control, [(arguments.gap / 2, "process killed", 0)], arguments)}
    runs |= {name: run(CONTENDERS[name], failures, arguments) for name in arguments.only}
    if arguments.json:
        arguments.json.write_text(json.dumps(runs))
    results = {name: summarise(runs[name], failures, runs["control"]) for name in arguments.only}
    columns = {"repeated": "Done twice", "restore": "Restore", "lost": "Lost per failure"}
    columns |= {kind: kind.capitalize() for kind in KINDS}
    rows = [[name, *(f"{r[key]:.2f} s" for key in columns), f"{r['saving']:.1%}"] for name, r in results.items()]
    print_table(["Checkpointer", *columns.values(), "Spent on saving"], rows)
    if arguments.plot:
        lost = {name: result["lost"] for name, result in results.items()}
        plot_bars({"Steps done twice, plus the restore": lost}, "Seconds of work lost per failure", arguments.plot)


if __name__ == "__main__":
    main()
