"""What a tensor holds: statistics, summaries, locations and comparison. Callers hide these reads from the engine."""
