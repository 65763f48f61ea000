import contextlib

import pytest

from harness.ops.head import short_of_memory


@pytest.fixture(params=["recompute", "keep", "chunks"])
def recompute(request):
    with short_of_memory(2**18) if request.param == "chunks" else contextlib.nullcontext():
        yield {"recompute": True, "keep": False, "chunks": None}[request.param]
