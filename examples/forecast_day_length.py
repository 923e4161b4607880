"""Forecast the length of the day, three days ahead, with a network from an architecture file.

Tides and winds change the Earth's spin, so a day differs from 86,400 seconds by a millisecond or
so. The daily measurements are the EOP C04 series of the International Earth Rotation and Reference
Systems Service (IERS), made at Paris Observatory. The astropy-iers-data package ships them.

The script writes a CSV file, and then only runs the commands that it prints.
"""

import argparse
import shlex
import tempfile
from pathlib import Path

import numpy as np
from astropy_iers_data import IERS_B_FILE

from parallel_ad import cli

HERE = Path(__file__).parent
WINDOW, HORIZON, HOLDOUT = 16, 3, 0.2


def write_series(path):
    """The years 2010 to 2019, in milliseconds over 86,400 seconds."""
    table = np.loadtxt(IERS_B_FILE, usecols=(0, 1, 2, 12))
    table = table[(table[:, 0] >= 2010) & (table[:, 0] < 2020)] * [1, 1, 1, 1000]
    np.savetxt(path, table, fmt="%d-%02d-%02d,%.4f", header="date,excess_ms", comments="")
    return table[:, 3]


def command(*words):
    words = [str(word) for word in words]
    print("$ parallel-ad", shlex.join(words))
    if status := cli.main(words):
        raise SystemExit(status)


def forecast(folder, epochs=10):
    """The RMS errors of the network and of the last-value forecast, on the held-out days."""
    data, model, out = (folder / name for name in ("days.csv", "days.safetensors", "forecast.csv"))
    series = write_series(data)
    command(
        *("train", HERE / "gru_forecaster.json", data),
        *("--wiring", HERE / "gru_forecaster.wiring.json", "--checkpoint", model),
        *("--target", "excess_ms", "--window", WINDOW, "--horizon", HORIZON),
        *("--holdout", HOLDOUT, "--learning-rate", 0.01, "--epochs", epochs),
    )
    command("predict", model, data, "--out", out)

    # The last forecasts are for days after the series ends.
    predicted = np.loadtxt(out, delimiter=",", skiprows=1, usecols=1)[:-HORIZON]
    days = int(len(predicted) * HOLDOUT)
    errors = predicted[-days:] - series[-days:], (series[:-HORIZON] - series[HORIZON:])[-days:]
    return [float(np.sqrt(np.mean(error**2))) for error in errors]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--folder", type=Path, help="keep the files here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        network, last_value = forecast(folder, arguments.epochs)
    print(f"RMS error on unseen days: {network:.3f} ms, against {last_value:.3f} ms for last value")
