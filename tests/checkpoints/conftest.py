"""What the tests of checkpoints share."""

import os

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture(autouse=True)
def no_wait_for_the_disk(monkeypatch):
    """A sync takes longer than the rest of a small save. The tests' child processes still sync."""
    monkeypatch.setattr(os, "fsync", os.fstat)
