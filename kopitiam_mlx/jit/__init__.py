"""A small vector language, and its compilation by Numba. The loader and the CPU kernels are written in it."""
