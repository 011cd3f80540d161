"""What the commands, the translator and the profiler share, and that is not attention."""
