"""All that an owner works out in the clear. Nothing here imports torch, so an owner without it can give its input."""
