"""Differentially private training (DP-SGD) and metrics on secret shares."""
