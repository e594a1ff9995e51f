import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# The test processes already fill the cores.
torch.set_num_threads(1)


def pytest_collection_finish():
    # Otherwise each full garbage collection walks through all of torch, SymPy and the collected tests.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_build_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYMNET_CACHE_DIR", str(tmp_path_factory.mktemp("build-cache")))
        yield
