"""Every scenario of `parallel-ad stress`, briefly, and the command itself."""

import random
import re
from functools import partial

import native_scenarios
import pytest

from parallel_ad.cli import main
from parallel_ad.engine import commit
from parallel_ad.testing import explore, explore_all, rounds
from parallel_ad.testing.scenarios import SCENARIOS, Scenario, same_bits

every_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)


@every_scenario
def test_explored(scenario):
    case = rounds.tiny_case(scenario, random.Random(0))
    assert explore(partial(scenario.run, case), 20, workers=3).switch_points > 50


@pytest.mark.parametrize("make", native_scenarios.SCENARIOS)
def test_the_native_scheduler_explored(make):
    explore(make(), 20, depth=5, workers=native_scenarios.SCENARIOS[make])


@every_scenario
def test_on_real_threads(scenario):
    assert rounds.run_on_threads(scenario, random.Random(1), callers=2) > 0


@pytest.mark.parametrize("scenario", [SCENARIOS[1], SCENARIOS[10]], ids=["eager", "compiled"])
def test_sixty_four_callers(scenario):
    assert rounds.run_on_threads(scenario, random.Random(2), callers=64) >= 128


def test_every_schedule_of_a_tiny_graph():
    case = rounds.tiny_case(Scenario(same_bits, whole=False), random.Random(0), callers=1)
    assert explore_all(partial(same_bits, case), preemptions=1).schedules > 50


def test_command_runs_to_the_counts(capsys, monkeypatch):
    monkeypatch.setattr(rounds, "SCHEDULES_PER_ROUND", 5)
    assert main(["stress", "--schedules", "10", "--passes", "1", "--seed", "18"]) == 0
    output = capsys.readouterr()
    assert re.search(r"No mismatch.* in 10 explored schedules and [1-9]", output.out)
    assert "100%" in output.err


def test_command_stops_on_time(capsys):
    assert main(["stress", "--seconds", "1e-9", "--seed", "19"]) == 0
    assert "(1 rounds" in capsys.readouterr().out


def test_command_reports_a_failure_and_how_to_repeat_it(capsys, monkeypatch):
    monkeypatch.setattr(commit, "with_leaves_locked", lambda leaves, work: None)
    assert main(["stress", "--rounds", "3", "--seed", "2"]) == 1
    output = capsys.readouterr().out
    assert "FAILED in nothing_lost" in output
    assert "stress --seed 2 --rounds 1" in output


@pytest.mark.parametrize("option", ["--seconds=0", "--seconds=nan", "--passes=-1"])
def test_command_refuses_bad_limits(option, capsys):
    assert main(["stress", option]) == 1
    assert "must be above 0" in capsys.readouterr().err
