"""Faults in the protocols by which a dealing owner, input-only owners and secure sums hide their rows."""

from planted import Fault

_VIEWS = "protocols/test_views_by_role.py::test_"
_EACH_ROLE = _VIEWS + "each_role_sees_the_same_whatever_the_data_of_the_others[logistic]"
_LINKED = _VIEWS + "no_owner_learns_which_of_its_rows_were_linked[nullcontext-False-False]"

FAULTS = [
    Fault(
        "topologies: an input-only owner's arrays share their masks",
        "parties/engine/deliveries.py",
        "derived_key(seed, item.model_dump_json())",
        'derived_key(seed, "masks")',
        _EACH_ROLE,
    ),
    Fault(
        "topologies: the dealer is sent masked rows",
        "parties/engine/deliveries.py",
        "return list(range(len(topology.holders)))",
        "return list(range(len(topology.core)))",
        _EACH_ROLE,
    ),
    Fault(
        "topologies: the weighted share is passed on without a mask",
        "parties/engine/owned_rows.py",
        "lambda: weighted + session.mask(shape)",
        "lambda: weighted + 0 * session.mask(shape)",
        _VIEWS + "the_weighted_share_that_a_holder_passes_on_does_not_complete_the_others[True]",
    ),
    Fault(
        "topologies: an owner matches its own table",
        "mpc_service/contract/plan/topology.py",
        "if member not in (first, second)]",
        "if member != second]",
        _LINKED,
    ),
    Fault(
        "topologies: a secure sum has no masks",
        "parties/engine/aggregation.py",
        "masked = self._masked(own)",
        "masked = np.array(own)",
        _VIEWS + "a_secure_sum_hides_each_owners_words_without_a_dealer[federated-4-True]",
    ),
    Fault(
        "topologies: holders without data forget what they have opened",
        "parties/node/worker.py",
        "if self._name in topology.signers:\n            hello.opened",
        "if self._name in topology.owners:\n            hello.opened",
        "models/test_topologies.py::test_holders_without_data_do_not_open_the_noisy_scaling_again_when_they_resume",
    ),
    Fault(
        "topologies: an absent owner's error comes before the limits",
        "parties/node/gifts.py",
        "defers_errors=not plan.job.privacy",
        "defers_errors=False",
        "models/test_topologies.py::test_an_absent_owners_errors_come_after_the_disclosure_limits",
    ),
]
