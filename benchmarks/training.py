"""The pause and the training time lost under Lightning, beside the peers. It trains on a GPU where there is one."""

import argparse
import json
from pathlib import Path
from statistics import stdev

from lightning_async_ckpt._util.units import parse_size
from lightning_async_ckpt.cli.bench.runner import PEERS, VARIANTS, compare, summarise
from lightning_async_ckpt.storage.access import Access

from . import bare_upload
from .common import MB, alone, milliseconds, plot_bars, print_table, store

LINKS = {"plain": (0, 0), "slowed": (50 * MB, 100 * MB)}
BARE = "bare sockets"
NAMES = {
    "device": ("control", *PEERS, "ours-at-step-2", BARE),
    "waits": ("control", "dcp-process", "ours", BARE),
    "cpu": ("ours", "ours-defer-none", "ours-defer-parameters"),
}
LOSS_HEADER = ["First pause", "Later pause", "Time lost", "Of it, slower work", "Stored after", "Step"]


def lost(run):
    return f"{run['mean_lost']:.3f} ± {stdev(run['lost']) / len(run['lost']) ** 0.5:.3f} s"


def loss_cells(run):
    pauses = (milliseconds(run[key]) for key in ("first_pause", "later_pause"))
    return [
        *pauses,
        lost(run),
        milliseconds(run["mean_busier"]),
        f"{run['stored_after']:.1f} s",
        milliseconds(run["step"]),
    ]


def beside_bare_upload(urls, *arguments):
    """What training loses to a store that shares its cores, whoever uploads."""
    from lightning_async_ckpt.cli.bench import peers
    from lightning_async_ckpt.cli.bench.__main__ import measure

    class Bare(peers.TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **keywords):
            senders.append(bare_upload.start(urls))

    senders = []
    peers.MAKERS[BARE] = lambda url: peers.Peer(Bare(), lambda: any(sender.poll() is None for sender in senders))
    return {"name": BARE} | summarise(measure(BARE, *arguments))


def measure_on(name, link, size, *arguments):
    """Each has a server of its own, since MinIO keeps deleted files in memory for minutes."""
    with store(*LINKS[link]) as (url, server):
        if name == BARE:
            return alone(
                beside_bare_upload, bare_upload.signed_urls(server, f"{url}/bare", size), url, size, *arguments
            )
        (result,) = compare(Access(server.options).store(url), url, [name], size, *arguments)
        return result


def report(link, runs):
    print(f"{link} link", *(f"{run['name']}: {run}" for run in runs if "lost" not in run), sep="\n")
    rows = [
        [run["name"], *loss_cells(run), milliseconds(run["copy"]), milliseconds(run["pickle"])]
        for run in runs
        if "lost" in run
    ]
    print_table(["Checkpointer", *LOSS_HEADER, "One copy", "Pickle"], rows)


def plot(results, path):
    panels = {
        f"{link.capitalize()} link": {
            run["name"]: run["mean_lost"] for run in runs if "lost" in run and run["name"] in PEERS
        }
        for link, runs in results.items()
    }
    plot_bars(panels, "Seconds of training lost per checkpoint", path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--saves", type=int, default=4, help="by each checkpointer")
    parser.add_argument("--step", choices=NAMES, default="device", help="what bounds a training step")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["plain"])
    parser.add_argument("--only", nargs="+", choices=(*PEERS, *VARIANTS, BARE))
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="keep every timing in this file")
    arguments, results = parser.parse_args(), {}
    for link in arguments.links:
        names, given = arguments.only or NAMES[arguments.step], (arguments.size, arguments.saves, arguments.step)
        results[link] = [measure_on(name, link, *given) for name in names]
        report(link, results[link])
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
