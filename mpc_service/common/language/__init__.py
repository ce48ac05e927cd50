"""Public causal language models: finding and pinning their files, loading them, and prompting them."""
