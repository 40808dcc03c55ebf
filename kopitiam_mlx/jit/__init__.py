"""A small vector language, and its compilation by LLVM. The loader and the CPU kernels are written in it."""
