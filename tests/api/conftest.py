from contextlib import ExitStack

import pytest

from tests.api.scripted import write_model
from tests.api.stage import staged


@pytest.fixture
def stage_of(tmp_path):
    """`stage_of(family, ranks=..., **flags)` is an ingress in front of scripted ranks."""
    with ExitStack() as stages:
        yield lambda family="granite", **flags: stages.enter_context(
            staged(write_model(tmp_path / family, family), **flags)
        )


@pytest.fixture
def stage(stage_of):
    return stage_of()
