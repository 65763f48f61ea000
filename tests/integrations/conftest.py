import pytest

from arcweld.integrations._transformers.guards import forget_warnings


@pytest.fixture(autouse=True)
def _no_warning_is_spent():
    """A fallback warns once in a process, so what one test sees would depend on the tests before it."""
    forget_warnings()
