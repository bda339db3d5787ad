import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.isolated import GRANITE


def pytest_configure():
    os.environ["USE_HUB_KERNELS"] = "0"  # on a GPU, transformers would download kernels in place of its reference code
    torch.set_num_threads(1)  # the oracles are tiny, and OpenMP's threads spin when ranks hold the other cores


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the test modules have imported


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of that family's tiny checkpoint, which tests must not change."""
    from tests.checkpoints import write_tiny

    root = tmp_path_factory.mktemp("tiny")
    return lambda family="granite": root / family if (root / family).exists() else write_tiny(root / family, family)


@pytest.fixture(scope="session")
def server(tiny):
    """Tiny Granite on two CPU ranks, shared by all tests: leave it as you found it."""
    from tests.server import serve

    with serve(tiny("granite"), "-dp", 2, "--kv-cache-memory-bytes", 1 << 27) as running:
        yield running


@pytest.fixture
def stage_of(tmp_path):
    """`stage_of(family, ranks=..., **flags)` is an ingress in front of scripted ranks."""
    from tests.api.scripted import write_model
    from tests.api.stage import staged

    with ExitStack() as stages:
        yield lambda family="granite", **flags: stages.enter_context(
            staged(write_model(tmp_path / family, family), **flags)
        )


@pytest.fixture
def stage(stage_of):
    return stage_of()


@pytest.fixture(scope="session")
def granite():
    """The folder of the real Granite checkpoint."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(GRANITE, "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"{GRANITE} is not in the Hub cache; `make test` downloads it")
    return Path(path).parent


@pytest.fixture(scope="session")
def test_data():
    """The folder of larger data that the repository does not hold."""
    if not os.environ.get("MORAY_TEST_DATA"):
        pytest.skip("MORAY_TEST_DATA is not set")
    return Path(os.environ["MORAY_TEST_DATA"])
