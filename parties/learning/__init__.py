"""Models and metrics, written against the CrypTensor API."""
