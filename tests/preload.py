"""What the ranks of `tests.ranks` fork from."""

import gc

import tests.ranks  # noqa: F401

gc.freeze()  # or each rank's first collection walks all that is imported, and so copies its pages
