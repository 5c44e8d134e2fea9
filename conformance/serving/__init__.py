"""vLLM on the emulator, against transformers on the CPU."""
