"""An owner's work on a language model, in the clear and with torch. `aggregated.language` sums it across owners."""
