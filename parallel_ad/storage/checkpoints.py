"""A training run in one file."""

from typing import Any

from parallel_ad.storage import files
from parallel_ad.storage.run import Generators, Loaders, Model, Optimizers, Run, Schedules


def save_checkpoint(
    path: files.PathLike,
    model: Model,
    optimizer: Optimizers = None,
    scheduler: Schedules = None,
    *,
    loader: Loaders = None,
    generators: Generators = None,
    metadata: object = None,
) -> None:
    """Write the state of one step, while other threads may go on training.

    `model` is a Module, or a dict or list of Parameters and Modules. The arrays, counters and
    generators in a Module's attributes are saved too. `optimizer`, `scheduler` and `loader` may be
    lists. The generator of `pad.seed` is always saved, with those named in `generators`.
    `metadata` is anything that JSON can hold.
    """
    arrays, record = Run(model, optimizer, scheduler, generators, loader).capture()
    record["metadata"] = {} if metadata is None else metadata
    files.write(path, arrays, checkpoint=record)


def load_checkpoint(
    path: files.PathLike,
    model: Model | None = None,
    optimizer: Optimizers = None,
    scheduler: Schedules = None,
    *,
    loader: Loaders = None,
    generators: Generators = None,
) -> Any:
    """Restore what is passed, and return the metadata.

    If more than the model is passed, a run is being resumed, and the generator of `pad.seed` is
    restored too. If anything does not fit, this raises ValueError and nothing has changed.
    """
    resumes = any(part is not None for part in (optimizer, scheduler, loader, generators))
    if model is None and (optimizer or scheduler or generators or loader is not None):
        raise TypeError("load_checkpoint needs the model too, to restore anything.")
    run = None if model is None else Run(model, optimizer, scheduler, generators, loader)
    arrays, header = files.read(path)
    if "checkpoint" not in header:
        raise ValueError(
            f"{path} holds plain arrays, not a checkpoint. "
            "Use `model.load_state_dict(pad.load(path))`."
        )
    try:
        metadata = header["checkpoint"]["metadata"]
        if run is not None:
            run.restore(arrays, header["checkpoint"], random_state=resumes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged, so nothing was loaded ({error!r}).") from error
    return metadata
