"""What the nodes of a scoring endpoint compute on shares for each query."""
