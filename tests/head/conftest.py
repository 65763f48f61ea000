import pytest


@pytest.fixture(params=[True, False], ids=["recompute", "keep"])
def recompute(request):
    return request.param
