"""Hypothesis settings: the same examples on every run, and no deadline on a busy machine."""

from hypothesis import settings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
