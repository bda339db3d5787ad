import json
from functools import cache

import pytest

from tests.drafters import write_eagle3, write_with_mtp


@pytest.fixture(scope="session")
def drafted(tiny, tmp_path_factory):
    """`drafted(method, family)` is a tiny checkpoint's folder, and a `speculative_config` for it."""
    root = tmp_path_factory.mktemp("drafted")

    @cache
    def make(method, family):
        if method == "mtp":
            return write_with_mtp(root / family, family), {"method": method}
        if method == "ngram":
            return tiny(family), {"method": method, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
        hidden = json.loads((tiny(family) / "config.json").read_text())["hidden_size"]
        return tiny(family), {"model": str(write_eagle3(root / f"eagle3-{family}", hidden))}

    return make
