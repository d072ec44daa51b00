"""The graph suite."""
