import datetime
import math

import pytest

from ortrocm.settings import Keywords, session_settings


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("300", 300),
        (' "1.5" ', 1.5),
        ("0", 0),
        ("30s\r", 30),
        ("5m", 300),
        ("5 Minutes", 300),
        ("2h", 7200),
        ("500ms", 0.5),
        ("never", math.inf),
    ],
)
def test_durations_as_people_type_them(monkeypatch, typed, seconds):
    monkeypatch.setenv("ORTROCM_UNLOAD_AFTER", typed)
    monkeypatch.setenv("ORTROCM_RESERVE_TIMEOUT", typed)
    settings = session_settings(Keywords(), {})
    assert settings.unload_after == settings.reserve_timeout == seconds


@pytest.mark.parametrize("typed", ["-1", "1,5", "5 days", "soon", "true", "nan"])
def test_an_unclear_duration_is_refused(monkeypatch, typed):
    monkeypatch.setenv("ORTROCM_UNLOAD_AFTER", typed)
    with pytest.raises(ValueError, match=f"ORTROCM_UNLOAD_AFTER must be .* not '{typed}'"):
        session_settings(Keywords(), {})


def test_the_keyword_wins(monkeypatch):
    monkeypatch.setenv("ORTROCM_UNLOAD_AFTER", "5")
    keywords = Keywords(unload_after=datetime.timedelta(minutes=1))
    assert session_settings(keywords, {}).unload_after == 60


def test_a_name_is_text():
    with pytest.raises(TypeError, match="name must be a string"):
        session_settings(Keywords(name=b"faces"), {})
