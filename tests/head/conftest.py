import pytest


@pytest.fixture(params=[True, False], ids=["recompute", "keep"])
def recompute(request):
    return request.param


def pytest_collection_modifyitems(items):
    """The CPU always recomputes, so there the hazards alone pass `recompute=False`."""

    def is_repeat(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("device") == "cpu" and params.get("recompute") is False

    items[:] = [item for item in items if not is_repeat(item)]
