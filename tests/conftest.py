import os
from functools import cache

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@cache
def _missing(marker):
    from graphjson._runtime.cudnn import libraries

    return libraries.missing_gpu() if marker == "gpu" else libraries.missing_installation()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cudnn") and (reason := _missing("cudnn")):
        if os.environ.get("GRAPHJSON_REQUIRE_CUDNN"):
            pytest.fail(f"cuDNN is required here: {reason}", pytrace=False)
        pytest.skip(reason)
    if item.get_closest_marker("gpu") and (reason := _missing("gpu")):
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    """Keep compiled plans out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
