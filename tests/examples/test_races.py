"""The races run, and their baseline is tuned as the manual says."""

import json
import re

import numpy as np
import pytest

import race
import race_bert
import race_entrants
import race_runs
import race_transformer
import race_trials


@pytest.mark.parametrize("program", [race, race_transformer], ids=lambda x: x.__name__)
def test_a_trial_race_prints_a_table(program, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program.main(["--quick"])
    printed = capsys.readouterr().out
    assert re.search(r"AdamW.*\d\.\d+", printed, re.S) and "nan" not in printed


def test_adamw_is_tuned_for_every_case():
    kept = json.loads(race.SETTINGS.read_text())
    assert race_runs.TUNING_SEED not in race.SEEDS
    assert kept.keys() == set(map(str, race.CASES))
    for entry in kept.values():
        assert entry["trials"] >= 30
        assert entry["settings"].keys() == race_runs.LADDERS.keys()
        assert entry["settings"]["rate"] in race_runs.LADDERS["rate"][1:-1]


def test_a_word_is_cut_into_its_longest_pieces():
    ids = {"the": 0, "there": 1, "##f": 2, "##fore": 3, ",": 4}
    assert race_bert.tokenize("Therefore, the", ids).tolist() == [1, 3, 4, 0]


@pytest.mark.parametrize("rate", [0.001, 0.008, 0.064])
def test_the_search_finds_the_best_settings_from_either_side(rate):
    tried = []

    def loss(settings):
        tried.append(settings)
        return np.log(settings["rate"] / 0.008) ** 2 + (settings["b1"] - 0.7) ** 2

    best, count = race_trials.search(loss, {"rate": rate, "b1": 0.9}, 16)
    assert best == {"rate": 0.008, "b1": 0.7}
    assert count == len(tried) <= 16


@pytest.mark.parametrize("start", [2, 5, 9])
def test_arrival_interpolates(start):
    assert race_transformer.arrival(lambda n: 10 - n, 5.75, start) == 4.25
    assert np.isnan(race_transformer.arrival(lambda n: 1 / n, 0, start))


def test_a_stopped_race_resumes(tmp_path):
    race_trials.remembered(tmp_path / "runs", lambda *_: np.inf)("a", {"rate": 1})
    again = race_trials.remembered(tmp_path / "runs", lambda *_: 2.0)
    assert [again("a", {"rate": x}) for x in (1, 2)] == [np.inf, 2.0]


def test_the_transformers_race_is_fair():
    kept = json.loads(race_transformer.SETTINGS.read_text())
    assert race_transformer.TUNING_SEED not in race_transformer.Race().seeds
    for name, entrant in (race_entrants.ENTRANTS | race_entrants.FRUGAL).items():
        assert kept[name]["settings"].keys() == entrant.start.keys() >= {"rate", "b1"}
    for name, entry in kept.items():
        baseline = "AdamW, long" if name.endswith(", long") else "AdamW"
        assert entry["trials"] <= kept[baseline]["trials"]
