"""What watches a run between its chunks: progress, signals and checkpoints."""
