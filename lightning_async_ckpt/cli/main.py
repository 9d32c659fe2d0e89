"""Parse the command line, run one command, and show its result."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module, metadata
from typing import Any

from .._util.text import unquoted
from .._util.units import parse_duration, parse_size
from ..errors import CheckpointError, CorruptCheckpointError, redact
from .output import COULD_NOT_RUN, FOUND_PROBLEM, Result, in_own_terms

_EPILOG = """Credentials come from each cloud's variables, an AWS profile, or fsspec's configuration.
Exit status: 0 for success, 1 if a run, a checkpoint or the store has a problem, 2 if the command could not run."""
_INTERRUPTED = 130
_MODULES = {"bench": ".bench.command"}


def _argument(parse: Callable[[str], Any], example: str) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid. Give, for example, {example}.") from None

    return checked


def _step(text: str) -> str:
    text = unquoted(text).rstrip("/")
    return str(int(digits)) if (digits := text.replace("_", "").replace(",", "")).isdecimal() else text


class _Version(argparse.Action):
    """Only if asked: a copy that is not installed has no version."""

    def __call__(self, parser: argparse.ArgumentParser, *arguments: Any) -> None:
        print(parser.prog, metadata.version(parser.prog))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-async-ckpt", description="Look after stored checkpoints.", epilog=_EPILOG
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version, and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    size = _argument(parse_size, "512MiB")

    def command(name: str, summary: str, url: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        added.add_argument("url", help=url)
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        added.add_argument("--endpoint-url", help="the address of an S3-compatible store")
        added.add_argument("--profile", help="an AWS profile")
        return added

    below, scratch = "a checkpoint, or a folder to search", "the folder that checkpoints will go to"
    command("ls", "List checkpoints with their step, size, age and state.", f"{below}, or a spill_dir")
    status = command("status", "Show whether a run is alive, and what it has kept.", "a run, or a folder of runs")
    status.add_argument("--plot", metavar="FILE", help="draw steps against time into a .png, .svg or .pdf")
    command("verify", "Read checkpoints and check their checksums.", below)

    export = command(
        "export", "Write a checkpoint's full weights.", "a checkpoint of any kind, or a run's folder for its newest"
    )
    export.add_argument("output", help="a .ckpt or .safetensors file, or a folder/ for from_pretrained")
    export.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="by default, the stored one")
    export.add_argument(
        "--strip-prefix", default="", metavar="PREFIX", help="keep only the weights below it, without it"
    )
    export.add_argument("--key", help="of the model in the checkpoint's dictionary, where there are several")
    export.add_argument("--tag", help="a DeepSpeed tag, instead of the one that `latest` names")
    export.add_argument(
        "--allow-pickle", action="store_true", help="load any Python object, which lets the checkpoint run code"
    )

    back = command("rollback", "Make a stopped run go on from an earlier step. Nothing is deleted.", "a run's folder")
    fork = command("fork", "Copy one step of a run into a new folder, as a run of its own.", "a run's folder")
    fork.add_argument("new_url", help="an empty folder, in any store")
    for each, option in ((back, "--to"), (fork, "--at")):
        each.add_argument(option, dest="step", type=_step, required=True, help="a step, or a checkpoint's name")
        each.add_argument("--no-verify", dest="verify", action="store_false", help="do not read and check it first")

    gc = command("gc", "Find abandoned uploads and uncommitted leftovers.", "a folder to search, or a spill_dir")
    gc.add_argument("--delete", action="store_true", help="delete them; without this, they are only listed")
    age = _argument(lambda text: parse_duration(text, may_be_zero=True), "90s, 30m, 12h or 7d")
    gc.add_argument("--older-than", type=age, default="1h", help="spare anything newer (default 1h, at least 1m)")

    doctor = command("doctor", "Check permissions, link speed, memory and versions, and suggest settings.", scratch)
    doctor.add_argument("--checkpoint-size", type=size, help="what one node saves, for advice on memory and timing")

    bench = command("bench", "Compare the training time lost with that of other checkpointers.", scratch)
    bench.add_argument("--size", type=size, default="1GiB", help="of the state to save (default 1GiB)")
    bench.add_argument("--saves", type=int, choices=range(2, 101), metavar="N", default=4, help="by each (default 4)")
    bench.add_argument("--only", nargs="+", metavar="NAME", help="run only these checkpointers")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # As variables, they also reach the uploader and the checkpointers that `bench` runs.
    for variable, value in {"AWS_ENDPOINT_URL_S3": arguments.endpoint_url, "AWS_PROFILE": arguments.profile}.items():
        if value:
            os.environ[variable] = value
    try:
        result: Result = import_module(_MODULES.get(arguments.command, f".{arguments.command}"), __package__).run(
            arguments
        )
    except CheckpointError as error:
        print(f"lightning-async-ckpt {arguments.command}: {in_own_terms(error)}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"error": in_own_terms(error)}))
        return FOUND_PROBLEM if isinstance(error, CorruptCheckpointError) else COULD_NOT_RUN
    except KeyboardInterrupt:
        return _INTERRUPTED
    print(redact(json.dumps(result.data, indent=1) if arguments.json else result.text))
    return result.status
