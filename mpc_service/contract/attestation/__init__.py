"""Remote attestation of a dealer in a confidential VM. docs/attestation.md has the design and its limits."""
