"""Answers requests from an owner's folder. As a script it cannot import torch, and takes the requests piecemeal."""

import dataclasses
import importlib.abc
import pickle
import sys
from pathlib import Path

import numpy as np


class _Lacking(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torch", "crypten", "llvmlite"):
            raise ModuleNotFoundError(name)


def answers(folder, plan_json, wanted, piecemeal):
    """The words for each name. Piecemeal, it takes the last name first, and seven rows at a time from the end."""
    from mpc_service.common.home import Home
    from mpc_service.contract.plan.plan import Plan
    from parties.data.encoding import encode_table
    from parties.data.imputation import SiteImputer
    from parties.learning.local.site import Site
    from parties.node.vault import Vault

    plan = Plan.model_validate_json(plan_json)
    vault = Vault(Home(folder))
    own = encode_table(plan, folder.name, vault.read("data", vault.fingerprint("data")), "secret")
    if plan.job.imputes_multiply:
        own = dataclasses.replace(own, imputer=SiteImputer(plan, own.rows, "secret"))
    site = Site(folder.name, plan, own, b"secret")
    if not piecemeal:
        return {name: site.answer(name)(slice(0, rows)) for name, rows in wanted}
    words = {}
    for name, rows in reversed(wanted):
        pieces = [site.answer(name)(slice(start, min(rows, start + 7))) for start in reversed(range(0, rows, 7))]
        words[name] = np.concatenate(pieces[::-1])
    return words


if __name__ == "__main__":
    sys.path.pop(0)  # Its neighbours would hide modules of the standard library.
    sys.meta_path.insert(0, _Lacking())
    jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps([answers(*job, piecemeal=True) for job in jobs]))
