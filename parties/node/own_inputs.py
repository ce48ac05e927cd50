"""Gathers what one node brings to a job: its encoded rows, its shares of contributed rows, a model, and its limits."""

import dataclasses
import random
import sys

import numpy as np

from mpc_service.common.home import Home
from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import required
from mpc_service.contract.kinds.nearest import baseline_words
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.plan.plan import Plan
from parties.data.embedding import EmbeddingOptions, load_embedder
from parties.data.encoding import checked_table, encode_table
from parties.data.imputation import SiteImputer
from parties.data.memory import release_freed_memory
from parties.data.text_units import own_texts
from parties.learning.inputs import Inputs, TextSums
from parties.learning.local.encrypted_scoring import integer_weights
from parties.node.models import Models
from parties.node.planting import canary_row, plant
from parties.node.policy import read_policy
from parties.node.requests import Request, Requests
from parties.node.uploads import fetch_model, fetch_shares
from parties.node.vault import Vault


def read_inputs(home: Home, requests: Requests, request: Request, effort: EmbeddingOptions) -> Inputs:
    """Gather the inputs of one of the job's parties. Of a stored model, they have only what this party holds."""
    plan = request.parsed
    name = home.card().name
    policy = read_policy(home)
    own = Inputs()
    if plan.rows[name] and plan.job.data.text_label:
        own = Inputs(texts=_text_sums(home, request, effort, policy.canaries))
    elif plan.rows[name]:
        snapshot = Vault(home).read(plan.job.data.dataset, request.snapshot)
        own = encode_table(plan, name, snapshot, request.split, effort, policy.enforced_count)
        release_freed_memory()
        own = dataclasses.replace(own, identifiers=frozenset(policy.identifiers_in(plan, name, snapshot.published)))
        if plan.job.imputes_multiply:
            own = dataclasses.replace(own, imputer=SiteImputer(plan, required(own.rows), request.split))
    # A private job is held to the published size alone, which admission has checked.
    if own.rows and not plan.job.privacy and not plan.job.predicts:
        policy.check_rows(required(own.tallies)[0])
    shares = fetch_shares(home, plan.id, plan.contributed) if plan.contributed else None
    if plan.stored and name in plan.stored.holders:
        own = dataclasses.replace(own, model=Models(home).checked_weights(plan, plan.stored))
        if plan.job.serves and Endpoint(plan).method == "homomorphic":
            integer_weights(Endpoint(plan), required(own.model))  # It raises now if the scores would lack digits.
    # An owner who enforces the limits has approved any such job in person, and the analyst need not be told.
    if not policy.enforces and requests.nearly_repeats(plan.id, policy.least_count):
        own = dataclasses.replace(own, overlapping=frozenset([name]))
    return dataclasses.replace(
        own,
        shares=shares,
        least_rows=policy.least_rows,
        least_count=policy.least_count,
        enforces=policy.enforces and plan.draws_on(name),
    )


def _text_sums(home: Home, request: Request, effort: EmbeddingOptions, canaries: int) -> TextSums:
    """Load the job's language model for this party's texts. Each planted canary is a privacy unit of its own."""
    # transformers would otherwise import torchvision, which no text needs. A worker's process runs nothing else.
    sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]
    from parties.learning.language.sums import LanguageSums  # It loads torch and transformers.

    plan = request.parsed
    snapshot = Vault(home).read(plan.job.data.dataset, request.snapshot)
    texts = own_texts(plan, checked_table(plan, home.card().name, snapshot, request.split, effort))
    if plan.job.trains:
        planted = [canary for canary in plant(home, plan.id, request.secret, canaries) if canary.is_planted]
        texts.training.extend([canary_row(plan.job, canary.name, canary.pin)] for canary in planted)
    effort.report("loading the model", 0, 1)
    return LanguageSums(plan, texts, effort.device, random.SystemRandom(), effort.threads)


def public_model(home: Home, plan: Plan) -> Index | None:
    """Give the words of the job's stored model if it is no secret: a baseline's, or those that the front end keeps."""
    card = plan.stored
    if not card or card.holders:
        return None
    if plan.model.is_baseline:
        feature = next(iter(plan.job.data.embedded.values()))
        return np.frombuffer(baseline_words(card, load_embedder(feature, threads=1)), "<i8")
    return fetch_model(home, plan.id, card)
