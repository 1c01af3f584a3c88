import gc
import importlib
import os
from functools import cache

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

#: For each marker, the variable that turns the skip of its tests into a failure.
REQUIRED_BY = {"cudnn": "GRAPHJSON_REQUIRE_CUDNN", "gpu": "GRAPHJSON_REQUIRE_GPU"}


@cache
def _missing(marker):
    from graphjson._backends.cudnn.frontend import libraries

    return libraries.missing_gpu() if marker == "gpu" else libraries.missing_installation()


def _is_simulated(config):
    return config.pluginmanager.has_plugin("tests.simulated.plugin")


def _do_without(marker, reason):
    if os.environ.get(REQUIRED_BY[marker]):
        pytest.fail(f"{REQUIRED_BY[marker]} is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def pytest_ignore_collect(collection_path, config):
    if collection_path.parent.name == "simulated" and not _is_simulated(config):
        return True
    return None


def pytest_collection_finish():
    gc.freeze()  # or each later collection would walk through all the tests and all the modules


def pytest_sessionfinish():
    gc.unfreeze()  # or cudnn-frontend would report its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and _is_simulated(item.config):
        pytest.skip("only a real GPU can settle this")
    for marker in REQUIRED_BY:
        if item.get_closest_marker(marker) and (reason := _missing(marker)):
            _do_without(marker, reason)


def _has_faulted():
    from graphjson._backends.cudnn.launch.device import open_device
    from graphjson._backends.errors import CudaError, InstallationError

    try:
        with open_device() as device:
            return device.has_faulted()
    except (CudaError, InstallationError) as error:
        return isinstance(error, CudaError)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A fault makes every later CUDA call of its process fail, so the process must not run another test."""
    result = yield
    if item.get_closest_marker("gpu") and not _missing("gpu") and _has_faulted():
        if hasattr(item.config, "workerinput"):
            os._exit(1)  # pytest-xdist starts another worker
        pytest.exit(f"{item.nodeid} left the GPU faulted; with -n 1, the other tests would go on", 1)
    return result


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    """Keep compiled plans out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def _framework(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return _do_without("gpu", f"{name} is not installed")


@pytest.fixture
def torch(request):
    module = _framework("torch")
    if not _is_simulated(request.config):
        yield module
        return
    from tests.simulated import pytorch

    with pytorch.posing_as_cuda():
        yield module


@pytest.fixture
def cupy():
    return _framework("cupy")


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return _framework("jax.numpy")
