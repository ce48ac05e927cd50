"""From an owner's files to checked, encoded rows. Nothing here touches the network."""
