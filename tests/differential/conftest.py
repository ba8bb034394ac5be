from tests.faults.known_faults import pytest_itemcollected  # noqa: F401
