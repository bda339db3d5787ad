import tests.kernels.devices  # noqa: F401  (chooses Triton's mode before any kernel is defined)
