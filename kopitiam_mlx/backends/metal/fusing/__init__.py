"""Fusing the operations of a short step into few dispatches.

`patterns.py` finds regions of the graph that one kernel can compute, and `sources.py` writes their kernels. A kernel
is used if it passes its check (`checking.py`), and for as long as it isn't timed slower than the region's plain
operations (`contest.py`). `program.py` lowers the graph with the regions that are left.
"""
