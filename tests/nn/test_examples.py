import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pad.Engine(2):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_digits_reaches_97_percent(run):
    pytest.importorskip("sklearn")
    output = run("digits.py", "--epochs", 12, "--rounds", 1)
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) >= 97
    assert re.search(r"on 2: a speed-up of \d", output)


def test_the_transformer_learns_and_resumes_with_the_same_bits(run, tmp_path):
    pytest.importorskip("matplotlib")

    def train(folder, steps):
        options = "--steps", steps, "--out", tmp_path / folder, "--prompt", "A list", "--length", 9
        return run("char_transformer.py", *options)

    whole = train("whole", 8)
    train("broken", 5)
    resumed = train("broken", 8)
    assert "Resuming from step 5" in resumed
    assert re.search(r"\nA list.{9}\n$", whole, re.DOTALL)[0] in resumed
    files = [tmp_path / folder / "checkpoint.safetensors" for folder in ("whole", "broken")]
    np.testing.assert_equal(*map(pad.load, files))
    losses = pad.load_checkpoint(files[1])["training"]
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 0.2
    assert (tmp_path / "whole" / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_word_vectors_learn_from_two_threads(run):
    pytest.importorskip("pythonbible")
    output = run("word_vectors.py", "--epochs", 1, "--threads", 2)
    assert float(re.search(r"held-out text: ([\d.]+)%", output)[1]) > 27  # Chance is 16.7.
    # Threads interleave freely, so which numbers come nearest differs from run to run.
    number = r"two|four|five|six|seven|eight|ten|(twen|thir|for|fif)ty|hundred|\w+(teen|score)"
    assert re.search(rf"^three:.* ({number})\b", output, re.MULTILINE)


def test_actors_learn_to_balance_the_pole(run):
    pytest.importorskip("gymnasium")
    # Chance scores about 22.
    assert "The goal is reached" in run("actor_critic.py", "--goal", 100, "--moves", 200_000)
