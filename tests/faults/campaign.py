"""The long fault campaign: `python -m tests.faults.campaign --trials 520`."""

import argparse
import os
import sys
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from harness import LOOPBACK_ONLY
from harness.servers import PROGRAMS, s3_server
from tests.faults.plan import FAULTS, HELPERS, Plan
from tests.faults.trial import run_trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=520)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=4)
    parser.add_argument("--server", choices=PROGRAMS, default="minio")
    parser.add_argument("--only", nargs="+", choices=dict.fromkeys(FAULTS), default=FAULTS)
    arguments = parser.parse_args()
    os.environ.update(LOOPBACK_ONLY, OMP_NUM_THREADS="1")
    plans = [Plan.of(arguments.first_seed + number) for number in range(arguments.trials)]
    plans = [plan for plan in plans if FAULTS[plan.seed % len(FAULTS)] in arguments.only]
    counts = defaultdict(Counter)

    def attempt(plan):
        try:
            return run_trial(plan, server)
        except AssertionError:
            tqdm.write(f"Seed {plan.seed}: {traceback.format_exc()}", file=sys.stderr)
            return "wrong"

    with s3_server(arguments.server) as server, ThreadPoolExecutor(arguments.parallel) as pool:
        for plan, outcome in zip(plans, tqdm(pool.map(attempt, plans), total=len(plans), mininterval=5), strict=True):
            for row in (plan.name, "all"):
                counts[row].update(["trials", outcome, *["sharded"] * (plan.ranks > 1 and plan.fault not in HELPERS)])
    print(
        "| Fault | Trials | Of them sharded | All saves landed | The last did not | Wrong |\n|---|---|---|---|---|---|"
    )
    for name in dict.fromkeys([*FAULTS, "outage of two minutes", "all"]):
        cells = (str(counts[name][column]) for column in ("trials", "sharded", "completed", "stopped", "wrong"))
        print(f"| {name} | {' | '.join(cells)} |")
    return int(counts["all"]["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
