"""Statistical disclosure control on shares. `contract.disclosure_limits` says which checks a job gets."""
