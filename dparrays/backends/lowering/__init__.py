"""How `lang` becomes LLVM code through Numba: the part that every backend shares."""
