"""What the fork server imports once, so that each worker starts with it."""

import gc

import parties.node.dry_run
import parties.node.worker  # noqa: F401

gc.freeze()  # Collections in a worker then neither walk nor copy what was imported.
