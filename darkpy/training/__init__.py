"""The schedule, the update, the loop and its checkpoints."""
