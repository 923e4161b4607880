"""`parallel-ad train`."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
from tqdm import tqdm

from parallel_ad.architecture.documents import read
from parallel_ad.arrays import Array
from parallel_ad.cli import architecture_options as options
from parallel_ad.cli.samples import LearningTask, Samples, output_range, read_samples
from parallel_ad.cli.training import LOSSES, Recipe, TrainingRun
from parallel_ad.state.randomness import seed

_FLAGS = {"targets": "--target", "scale": "--no-scaling"}


def _within(
    kind: Callable[[str], float], low: float, high: float = math.inf
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) < high:
            limit = f" and below {high}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{limit}, not {text}")
        return value

    return number


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_architecture(parser)
    options.add_data(parser)
    add, count = parser.add_argument, _within(int, 1)
    add("--checkpoint", metavar="FILE", required=True, help="written after every epoch")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    existing.add_argument("--overwrite", action="store_true", help="replace the checkpoint")
    add("--epochs", type=count, default=20, help="in all, resumed ones included (default: 20)")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("--target", dest="targets", **names, help="columns (by name or number) or array to predict")
    add("--features", **names, help="default: the other measurements; with --window, the targets")
    add("--window", type=count, help="forecast a series from this many rows at a time")
    add("--horizon", type=_within(int, 0), help="how many rows ahead to forecast (default: 1)")
    add("--output", metavar="SLOT", help="the result to train (default: the one written last)")
    add("--no-scaling", dest="scale", action="store_false", default=None, help="use raw columns")
    add("--loss", choices=list(LOSSES), help=f"default: {Recipe.loss}")
    add("--holdout", type=_within(float, 0, 1), help=f"the share (default: {Recipe.holdout})")
    add("--batch-size", type=count, help=f"default: {Recipe.batch_size}")
    add("--learning-rate", type=_within(float, 0), help=f"Adam's (default: {Recipe.learning_rate})")
    add("--clip-norm", type=_within(float, 0), help=f"0 for none (default: {Recipe.clip_norm})")
    add("--seed", type=_within(int, 0), help=f"default: {Recipe.seed}")


def run(arguments: argparse.Namespace) -> int:
    options.import_types(arguments)
    path = arguments.checkpoint
    options.refuse_to_replace(path, arguments.architecture, arguments.wiring, arguments.data)
    training = _resume(arguments) if arguments.resume else _start(arguments)
    task, recipe = training.task, training.recipe
    arguments.rows = arguments.rows or training.reading.rows
    file = options.data_file(arguments, training.reading)
    samples, fitted, held_out = read_samples(
        training.network, task, file, print, recipe.holdout, recipe.seed
    )
    training.reading = samples.reading or training.reading
    if recipe.loss == "cross-entropy" and output_range(training.network, task) != (0, 1):
        raise ValueError(f"cross-entropy needs {task.output!r} to be a sigmoid or a softmax.")
    print(
        f"Fitting {task.output} to {', '.join(task.targets)} from "
        f"{', '.join(task.features or samples.inputs)}: {len(fitted)} samples, and "
        f"{len(held_out)} held out."
    )
    batches, done = math.ceil(len(fitted) / recipe.batch_size), len(training.history)
    total = max(arguments.epochs, done) * batches
    with tqdm(total=total, initial=done * batches, unit="batch", leave=False) as bar:
        for epoch in range(done + 1, arguments.epochs + 1):
            for loss in training.epoch(samples, fitted, held_out):
                bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
                bar.update()
            training.save(path)
            unseen = training.history[-1][1]
            line = f"epoch {epoch}/{arguments.epochs}: loss {loss:.6g}"
            bar.write(line if unseen is None else f"{line}, held-out loss {unseen:.6g}")
    if len(held_out) and task.features:
        _print_errors(training, samples, held_out)
    print(f"{path} holds the network after epoch {len(training.history)}.")
    return 0


def _given(arguments: argparse.Namespace, kind: type[LearningTask | Recipe]) -> dict[str, Any]:
    values = {field.name: getattr(arguments, field.name, None) for field in fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def _start(arguments: argparse.Namespace) -> TrainingRun:
    path = arguments.checkpoint
    if os.path.exists(path) and not arguments.overwrite:
        raise ValueError(f"{path} exists. Give --resume to go on from it, or --overwrite.")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ValueError(f"the folder of {path} does not exist.")
    for name in ("horizon", "order"):
        if getattr(arguments, name) is not None and arguments.window is None:
            raise ValueError(f"--{name} is for a series, so it needs --window.")
    recipe = Recipe(**_given(arguments, Recipe))
    seed(recipe.seed)
    return TrainingRun(
        read(arguments.architecture, "architecture"),
        arguments.wiring and read(arguments.wiring, "wiring"),
        dict(arguments.size),
        LearningTask(**_given(arguments, LearningTask)),
        recipe,
    )


def _resume(arguments: argparse.Namespace) -> TrainingRun:
    """Options that are left out keep their values. Only those of the optimizer may change."""
    training = TrainingRun.load(arguments.checkpoint)
    changed = []
    for name in ("architecture", "wiring"):
        path, stored = getattr(arguments, name), getattr(training, name)
        if path and read(path, name).content != (stored and stored.content):
            changed.append(path)
    if any(training.network.sizes.get(name) != value for name, value in arguments.size):
        changed.append("--size")
    for stored in (training.task, training.recipe):
        for name, value in _given(arguments, type(stored)).items():
            if name in ("learning_rate", "batch_size", "clip_norm"):
                setattr(stored, name, value)
            elif getattr(stored, name) != value:
                changed.append(_FLAGS.get(name, f"--{name}"))
    if changed:
        raise ValueError(
            f"{arguments.checkpoint} was trained with another {' and '.join(changed)}. Resume "
            "with the same, or start a new checkpoint."
        )
    training.optimizer.param_groups[0]["lr"] = training.recipe.learning_rate
    return training


def _print_errors(training: TrainingRun, samples: Samples, held_out: Array) -> None:
    task = training.task
    assert samples.targets is not None
    truth = task.unscaled(samples.targets[held_out])
    errors = task.unscaled(training.predict(samples, held_out)) - truth
    for k, name in enumerate(task.targets):
        line = f"Held-out RMS error of {name}: {np.sqrt(np.mean(errors[:, k] ** 2)):.6g}"
        if task.window and 0 < task.horizon <= held_out[0]:
            last = task.unscaled(samples.targets[held_out - task.horizon])[:, k]
            line += f" (last-value forecast: {np.sqrt(np.mean((last - truth[:, k]) ** 2)):.6g})"
        print(line)
