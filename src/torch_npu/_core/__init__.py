"""The C++ core, its builder, and Python kernels for it. It knows PyTorch, and nothing of any card."""
