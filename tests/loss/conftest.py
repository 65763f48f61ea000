import pytest

from harness.ops.loss import LOSSES, stats_call


@pytest.fixture(params=LOSSES)
def make_loss(request):
    return LOSSES[request.param]


@pytest.fixture(params=["token_stats", *LOSSES])
def make_unreduced(request):
    """Makes a call with results for each row, of `token_stats` or of a loss."""
    if request.param == "token_stats":
        return stats_call
    return lambda *args, **sizes: LOSSES[request.param](*args, reduction="none", **sizes)
