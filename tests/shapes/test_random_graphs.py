"""A quick share of the random graphs. `python -m benchmarks.padding_proof` tries many more."""

from collections import Counter

from ortrocm.shapes.facts import Facts
from tests.shapes.random_graphs import FAULTS, try_seed


def test_whatever_is_proved_gives_the_unpadded_answer():
    tallies = {seed: try_seed(seed) for seed in range(1200)}

    assert not {seed: tally for seed, tally in tallies.items() if any(tally[f] for f in FAULTS)}
    total = sum(tallies.values(), Counter())
    assert total["right"] > 8000
    assert total["cases split"] > 1000
    assert total["axes proved with a mask"] > 100


def test_they_would_find_an_unsound_rule(monkeypatch):
    monkeypatch.setattr(Facts, "require_fixed", lambda *_: None)

    assert any(try_seed(seed)["wrong"] for seed in range(200))
