import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from architecture.support import EXAMPLE, EXAMPLE_WIRING, ROOT, architecture
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad

pytest.importorskip("safetensors", reason="checkpoints need safetensors")

SERIES = ("train", EXAMPLE, "series.csv", "--wiring", EXAMPLE_WIRING, "--size", "hidden=3")
FORECAST = (*SERIES, "--target", "level", "--window", 2)


@pytest.fixture(autouse=True)
def series(isolated):
    values = 100 + 5 * np.sin(np.arange(42) / 2)
    np.savetxt("series.csv", values, header="level", comments="")
    return values


def write_linear(*after, section="staticInputs"):
    file = architecture("p = MatrixMultiply W x", "y = MatrixAdd p b", *after)
    file["wiring"] = {section: {"x": [2, 1]}, "weights": {"W": [1, 2], "b": [1, 1]}}
    Path("net.json").write_text(json.dumps(file))


def predictions(text):
    return np.loadtxt(text.splitlines()[1:], delimiter=",")


def test_the_example_beats_the_last_value(tmp_path):
    pytest.importorskip("astropy_iers_data")
    example = runpy.run_path(str(ROOT / "examples" / "forecast_day_length.py"))
    network, last_value = example["forecast"](tmp_path, epochs=3)
    assert network < 0.6 * last_value


def test_a_table_is_fitted_and_predicted_in_its_own_units(command):
    write_linear()
    x = np.random.default_rng(0).normal(50, 10, (40, 2))
    y = x @ [3, -2] + 1000
    rows = "".join(f"n{k},{a},{y[k]},{b}\n" for k, (a, b) in enumerate(x))
    Path("table.csv").write_text("name,a,=cost,b\n" + rows)
    options = "--target", "=cost", "--epochs", 30, "--learning-rate", 0.05, "--batch-size", 4
    text = command("train", "net.json", "table.csv", "--checkpoint", "model", *options)
    assert "from a, b: 32 samples, and 8 held out" in text
    assert text.count("held-out loss") == 30
    Path("net.json").unlink()
    Path("new.csv").write_text("b;a\n40;60,5\n55;45\n")
    text = command("predict", "model", "new.csv")
    assert text.startswith("row,predicted =cost\n")
    assert_allclose(predictions(text), [[1, 1101.5], [2, 1025]], atol=0.2)


def test_a_sigmoid_learns_labels_from_columns_in_arrays(command):
    write_linear("z = Sigmoid y")
    a, b = np.random.default_rng(0).normal(size=(2, 80))
    np.savez("data.npz", a=a, b=b, label=a > b)
    options = "--target", "label", "--loss", "cross-entropy", "--learning-rate", 0.1
    command("train", "net.json", "data.npz", "--checkpoint", "model", *options)
    command("predict", "model", "data.npz", "-o", "out.npz")
    assert np.mean((np.load("out.npz")["label"] > 0.5) == (a > b)) > 0.9


def test_arrays_may_give_a_target_for_every_step(command):
    write_linear(section="inputs")
    x = np.random.default_rng(0).normal(size=(40, 3, 2))
    np.savez("data.npz", x=x, y=x @ [1, -1])
    options = "--epochs", 30, "--learning-rate", 0.05, "--batch-size", 8
    command("train", "net.json", "data.npz", "--checkpoint", "model", *options)
    command("predict", "model", "data.npz", "-o", "out.npz", "--all-steps")
    assert_allclose(np.load("out.npz")["y"][..., 0, 0], x @ [1, -1], atol=0.02)
    assert_allclose(
        predictions(command("predict", "model", "data.npz"))[:, 1], x[:, -1] @ [1, -1], atol=0.02
    )


def test_resuming_gives_the_bits_of_an_unbroken_run(command):
    write_linear("z = ApplyDropout y")
    start = "train", "net.json", "series.csv", "--checkpoint"
    options = "--target", "level", "--window", 2, "--batch-size", 8
    command(*start, "whole", *options, "--epochs", 6)
    command(*start, "parts", *options, "--epochs", 2)
    assert "epoch 2/" not in command(*start, "parts", "--resume", "--epochs", 6)
    whole, parts = pad.load("whole"), pad.load("parts")
    assert whole.keys() == parts.keys()
    for name, array in whole.items():
        assert_array_equal(parts[name], array)
    assert pad.load_checkpoint("whole") == pad.load_checkpoint("parts")


def test_held_out_rows_do_not_reach_the_weights(command, series):
    command(*FORECAST, "--epochs", 1, "--checkpoint", "first")
    series[-8:] *= 3
    np.savetxt("series.csv", series, header="level", comments="")
    command(*FORECAST, "--epochs", 1, "--checkpoint", "second")
    first, second = (command("predict", name, "series.csv") for name in ("first", "second"))
    assert first == second
    assert predictions(first)[[0, -1], 0].tolist() == [3, 43]


def test_a_checkpoint_is_not_lost(command):
    command(*FORECAST, "--epochs", 1, "--checkpoint", "model")
    saved, again = Path("model").read_bytes(), (*FORECAST, "--checkpoint", "model")
    assert "--resume" in command(*again, status=1)
    assert "another --window" in command(*again, "--resume", "--window", 3, status=1)
    with np.errstate(all="ignore"):
        assert "lower --learning" in command(*again, "--resume", "--learning-rate", 1e308, status=1)
    assert "destroy" in command("predict", "model", "series.csv", "-o", "model", status=1)
    assert Path("model").read_bytes() == saved


def test_a_checkpoint_of_format_1_still_predicts_and_resumes(command):
    shutil.copy(Path(__file__).parent / "format_1.safetensors", "model")
    Path("new.csv").write_text("level\n100\n102\n")
    assert_allclose(predictions(command("predict", "model", "new.csv")), [3, 101.99316225138746])
    assert "epoch 2/2" in command(*FORECAST, "--checkpoint", "model", "--resume", "--epochs", 2)


def test_other_checkpoints_are_refused(command):
    model = pad.nn.Linear(1, 1)
    pad.save_checkpoint("plain", model)
    pad.save_checkpoint("later", model, metadata={"trained_architecture": {"version": 2}})
    assert "not written by" in command("predict", "plain", "series.csv", status=1)
    assert "later parallel_ad" in command("predict", "later", "series.csv", status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "--target"),
        (("--target", "level"), "takes 1 numbers, but the features [] give 0"),
        (("--target", "level", "--window", 50), "42 rows are too few"),
        (("--target", "level", "--window", 2, "--output", "forcast"), "nearest is 'forecast'"),
        (("--target", "level", "--window", 2, "--output", "state"), "'state' has 3 numbers"),
        (("--target", "level", "--window", 2, "--loss", "cross-entropy"), "sigmoid or a softmax"),
    ],
)
def test_options_that_do_not_fit(command, options, message):
    assert message in command(*SERIES, "--checkpoint", "model", *options, status=1)
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((4, 3)), "y": np.ones(4)}, "must be (samples, 2, 1)"),
        ({"x": np.ones((4, 2)), "y": np.ones(5)}, "number of samples"),
        ({"x": np.ones((4, 2)), "Y": np.ones(4)}, "no array 'y'. The nearest is 'Y'"),
        ({"x": np.full((4, 2), np.nan)}, "nan at [0, 0]"),
        ({"x": np.array([{}], object)}, "cannot be read"),
    ],
)
def test_arrays_that_do_not_fit(command, arrays, message):
    write_linear()
    np.savez("data.npz", **arrays)
    assert message in command("train", "net.json", "data.npz", "--checkpoint", "model", status=1)


def test_a_price_history_trains_the_same_newest_first(command):
    rows = [f'12/{k + 1:02}/2026,"${49_500 + 7 * k * (k % 3):,}.25"' for k in range(24)]
    results = []
    for order in (rows, [*rows[::-1], "Maximum,49822.25"]):
        Path("series.csv").write_text("\n".join(["Date,level", *order]))
        text = command(*FORECAST, "--epochs", 1, "--checkpoint", "model", "--overwrite")
        results.append(command("predict", "model", "series.csv"))
    assert results[0] == results[1]
    summary = text.partition("epoch 1/")[0]
    assert "Read 24 rows from series.csv, from 2026-12-01 (12/01/2026) to 2026-12-24" in summary
    assert "newest first" in summary
    assert "Left out line 26 ('Maximum')" in summary


def test_predict_reads_as_train_did(command):
    def write(name, header, rows, encoding):
        Path(name).write_text("\n".join([header, *rows]), encoding)

    rows = [f"{k + 1:02}/01/2026\t{1.001 + k / 1000:.3f}\t{k},5" for k in range(20)]
    write("series.csv", "Tag\tlevel\tGröße", rows, "cp1252")
    command(*FORECAST, "--epochs", 1, "--checkpoint", "model", "--encoding", "cp1252")
    assert len(predictions(command("predict", "model", "series.csv"))) == 19
    # By itself, this file shows neither its decimal mark nor which day comes first.
    write("short.csv", "Tag\tlevel", ["01/02/2026\t1.009", "02/01/2026\t1.001"], "utf-8")
    write("plain.csv", "level,Größe", ["1001,1", "1009,1"], "utf-8")
    assert command("predict", "model", "short.csv") == command("predict", "model", "plain.csv")
    command(*FORECAST, "--epochs", 2, "--checkpoint", "model", "--resume")


def test_an_order_that_was_given_holds_for_predict(command, series):
    command(*FORECAST, "--epochs", 1, "--checkpoint", "model")
    expected = command("predict", "model", "series.csv")
    np.savetxt("series.csv", series[::-1], header="level", comments="")
    command(*FORECAST, "--epochs", 1, "--checkpoint", "back", "--order", "newest-first")
    assert command("predict", "back", "series.csv") == expected
    assert command("predict", "back", "series.csv", "--order", "oldest-first") != expected


def test_a_table_without_a_header(command):
    write_linear()
    table = np.random.default_rng(0).normal(size=(12, 3))
    np.savetxt("all.csv", table, delimiter=",")
    np.savetxt("features.csv", table[:, 1:], delimiter=",")
    np.savetxt("other.csv", table[:, :1], delimiter=",")
    options = "--checkpoint", "model", "--target", 1, "--epochs", 1
    text = command("train", "net.json", "all.csv", *options)
    assert "Read 12 rows" in text
    assert "from column 2, column 3" in text
    assert command("predict", "model", "all.csv") == command("predict", "model", "features.csv")
    assert "no row of names" in command("predict", "model", "other.csv", status=1)


def test_the_only_column_of_a_series_is_its_target(command):
    assert "to level from" in command(*SERIES, "--window", 2, "--checkpoint", "m", "--epochs", 1)


def test_pandas_is_imported_only_to_read_a_table():
    code = "import sys, parallel_ad.cli.train; assert not {'pandas', 'babel'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("library", ["pandas", "openpyxl", "babel"])
def test_without_the_extra_a_table_is_refused_and_arrays_train(command, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    Path("model").write_text("an earlier checkpoint")
    options = "--checkpoint", "model", "--overwrite", "--epochs", 1
    message = command(*FORECAST, *options, status=1)
    assert f"needs {library}." in message
    assert 'pip install ".[tables]"' in message
    assert Path("model").read_text() == "an earlier checkpoint"
    write_linear()
    np.savez("data.npz", x=np.ones((4, 2)), y=np.ones(4))
    command("train", "net.json", "data.npz", *options)


def test_a_resumed_run_keeps_to_its_rows(command):
    command(*FORECAST, "--epochs", 1, "--checkpoint", "model", "--rows", "2:21")
    assert "Read 20 rows" in command(*FORECAST, "--epochs", 2, "--checkpoint", "model", "--resume")
    assert len(predictions(command("predict", "model", "series.csv"))) == 41


@pytest.mark.parametrize(
    "flag", ["--date-format=%d%d", "--date-format=dd.mm", "--rows=5", "--separator=ab"]
)
def test_a_flag_for_tables_is_checked(command, capsys, flag):
    with pytest.raises(SystemExit):
        command(*FORECAST, "--checkpoint", "model", flag)
    assert f"{flag.partition('=')[0]}: expected" in capsys.readouterr().err
