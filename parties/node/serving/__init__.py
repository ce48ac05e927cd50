"""The worker that serves one scoring endpoint at one node."""
