"""A node's part in attestation: the dealer's answers from inside its VM, and each party's check of them."""
