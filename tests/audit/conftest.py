from unittest.mock import MagicMock

import pytest


@pytest.fixture
def without_figures(monkeypatch):
    """Draw the report's figures on nothing, since rendering them takes most of its time."""
    monkeypatch.setattr("pdd_stream.audit.plots.Figure", MagicMock())
