"""Sigmoid gates: on the columns of attention's result, and on the rows of a shared expert's."""
