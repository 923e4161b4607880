"""The `parallel-ad` command. Each subcommand is a module with `configure(parser)` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from parallel_ad.version import __version__

_COMMANDS = {
    "info": "show the workers, the BLAS, the GIL and the native runner",
    "bench": "measure how a workload scales with threads",
    "stress": "look for races in the engine",
    "check": "check an architecture file, with or without wiring",
    "draw": "draw an architecture with Graphviz",
    "train": "fit an architecture to a CSV or .npz file",
    "predict": "apply a trained architecture to a CSV or .npz file",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="parallel-ad")
    parser.add_argument("--version", action="version", version=f"parallel_ad {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # Importing the other commands would only slow the start.
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
    arguments = parser.parse_args(argv)
    try:
        return int(module.run(arguments))
    except (ValueError, OSError, ImportError) as error:
        print(f"parallel-ad {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
