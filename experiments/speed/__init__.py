"""The speed benchmark: pyro_np, `neuralprocesses` and plain PyTorch, interleaved in one run."""
