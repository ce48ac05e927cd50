"""What the front end and the nodes agree on."""
