"""Several residual streams, which each block reads and writes through learned gates (mHC)."""
