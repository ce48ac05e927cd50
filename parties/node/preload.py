"""What the fork server imports once, so that each worker starts with it."""

import gc

gc.disable()  # Collections take a quarter of the time of importing torch, and free nothing.

import parties.node.dry_run  # noqa: E402
import parties.node.worker  # noqa: E402, F401

gc.freeze()  # Collections in a worker then neither walk nor copy what was imported.
gc.enable()
