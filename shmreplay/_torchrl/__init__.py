"""`shmreplay.torchrl`. TorchRL asks only for attributes, so nothing here imports or extends it."""
