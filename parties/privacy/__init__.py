"""Noise and clipping. `contract.mechanisms` says how much of each, and docs/privacy.md why that is enough."""
