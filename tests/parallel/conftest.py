"""A test that takes `rank` runs in every process of a world. Its other arguments must be picklable."""

import functools
import inspect

import pytest

import arcweld
from harness.ranks import World

# The transport, the back end and the number of ranks. NCCL refuses two ranks on one GPU.
WORLDS = [("gloo", "cpu", 2), ("gloo", "cpu", 4), ("gloo", "hopper", 2), ("gloo", "portable", 2), ("nccl", "hopper", 1)]


def _as_param(world):
    marks = [] if world[1] == "cpu" else [pytest.mark.gpu, pytest.mark.unsanitized]
    return pytest.param(world, marks=marks, id="-".join(map(str, world)))


@pytest.fixture(scope="session")
def find_world(tmp_path_factory):
    worlds = {}
    new_folder = functools.partial(tmp_path_factory.mktemp, "world")
    yield lambda *key: worlds.setdefault(key, World(*key, new_folder))
    for world in worlds.values():
        world.stop()


@pytest.fixture(params=[_as_param(world) for world in WORLDS])
def rank(request, find_world):
    """Here, what runs the test on every rank. There, a `harness.ranks.Rank`."""
    transport, backend, size = request.param
    if backend == "hopper" and arcweld.backend("cuda") != backend:
        pytest.skip("needs the Hopper back end")
    world = find_world(transport, "cpu" if backend == "cpu" else "cuda", size)
    return functools.partial(world.run, is_portable=backend == "portable")


def pytest_collection_modifyitems(items):
    def has_a_wanted_size(item):
        marker = item.get_closest_marker("ranks")
        return marker is None or item.callspec.params["rank"][-1] in marker.args

    items[:] = filter(has_a_wanted_size, items)


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    if "rank" not in arguments:
        return None
    run = arguments.pop("rank")
    if failures := run(pyfuncitem.path, pyfuncitem.originalname, arguments):
        pytest.fail("\n".join(failures), pytrace=False)
    return True
