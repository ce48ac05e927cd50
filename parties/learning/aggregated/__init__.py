"""The program of a job that is only noisy sums. Each owner works in the clear, and secure aggregation does the rest."""
