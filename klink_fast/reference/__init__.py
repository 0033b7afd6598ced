"""The papers' equations in plain PyTorch: the oracle, and the speed baseline."""
