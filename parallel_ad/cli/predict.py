"""`parallel-ad predict`."""

import argparse
import csv
import sys
import zipfile
from functools import partial
from typing import TextIO

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.cli import architecture_options as options
from parallel_ad.cli.samples import LearningTask, read_samples
from parallel_ad.cli.training import TrainingRun


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file that `parallel-ad train` wrote")
    options.add_data(parser)
    options.add_types(parser)
    parser.add_argument("-o", "--out", metavar="FILE", help="CSV or .npz (default: print CSV)")
    parser.add_argument(
        "--all-steps", action="store_true", help="in a .npz file, write every step, not the last"
    )


def run(arguments: argparse.Namespace) -> int:
    options.import_types(arguments)
    options.refuse_to_replace(arguments.out, arguments.checkpoint, arguments.data)
    trained, path = TrainingRun.load(arguments.checkpoint), arguments.out
    task, to_arrays = trained.task, bool(path) and path.lower().endswith(".npz")
    if arguments.all_steps and (task.features or not to_arrays):
        raise ValueError("--all-steps is for a network trained on arrays, with --out FILE.npz.")
    file = options.data_file(arguments, trained.reading)
    tell = partial(print, file=sys.stderr)  # Standard output may be the predictions.
    samples, everything, _ = read_samples(trained.network, task, file, tell)
    steps = 0 if arguments.all_steps else 1  # The last so many, and `[-0:]` is all of them.
    predictions = trained.predict(samples, np.sort(everything), steps)
    values = task.unscaled(predictions)
    if to_arrays:
        if task.features:
            arrays = dict(zip(task.targets, values.T, strict=True))
        else:
            arrays = {task.targets[0]: predictions if arguments.all_steps else predictions[:, 0]}
        _write_arrays(path, arrays)
    elif path:
        with open(path, "w", encoding="utf-8", newline="") as out:
            _write_table(out, task, values)
    else:
        _write_table(sys.stdout, task, values)
    return 0


def _write_arrays(path: str, arrays: dict[str, Array]) -> None:
    # np.savez would take a column named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _write_table(file: TextIO, task: LearningTask, values: Array) -> None:
    names = task.targets
    if len(names) < values.shape[1]:
        names = [f"{names[0]} {k}" for k in range(values.shape[1])]
    writer = csv.writer(file, lineterminator="\n")
    # The prefix also keeps a spreadsheet from running a name as a formula.
    writer.writerow(["row", *(f"predicted {name}" for name in names)])
    first = task.window + task.horizon if task.window else 1
    writer.writerows([number, *row] for number, row in enumerate(values.tolist(), first))
