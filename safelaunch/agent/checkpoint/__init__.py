"""Our own checkpoints: when to write them, what goes in, and which one to resume from."""
