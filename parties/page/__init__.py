"""The owner's page, which its own node serves on loopback."""
