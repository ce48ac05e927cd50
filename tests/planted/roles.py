"""Faults in how roles are chosen and consented to, and in what an owner outside the core is promised."""

from planted import Fault

_ROLES = "unit/test_roles.py::test_"
_INPUT_ONLY = "unit/test_input_only.py::test_"

FAULTS = [
    Fault(
        "roles: any party may follow a model's keepers",
        "mpc_service/contract/validation/plans.py",
        "if plan.format >= 7 and plan.parties !=",
        "if False and plan.parties !=",
        _ROLES + "the_front_end_cannot_add_a_party_to_a_stored_models",
    ),
    Fault(
        "roles: the front end chooses the filler",
        "mpc_service/contract/validation/roles.py",
        "if not set(plan.parties) <= {*needed, *filler}:",
        "if False:",
        _ROLES + "the_front_end_cannot_add_a_party_to_a_stored_models",
    ),
    Fault(
        "roles: the front end chooses the mode",
        "mpc_service/contract/validation/signed_jobs.py",
        " and planned.training.mode == default_mode(planned, bool(plan.contributed))",
        "",
        _ROLES + "the_front_end_cannot_fill_in_another_mode",
    ),
    Fault(
        "roles: contributed rows put a signed job on shares",
        "mpc_service/contract/validation/roles.py",
        "if signed_job and _contributions_weaken(",
        "if False and _contributions_weaken(",
        _ROLES + "contributed_rows_do_not_give_a_signed_job_two_holders",
    ),
    Fault(
        "roles: leaving parties out moves the core",
        "mpc_service/contract/plan/roles.py",
        "[] if parties_are_open else plan.parties",
        "plan.parties",
        _ROLES + "leaving_parties_out_does_not_move_the_core_of_a_signed_job",
    ),
    Fault(
        "roles: a holder gets a federated model past the policy",
        "parties/node/policy.py",
        "plan.topology.signers if plan.model.is_federated",
        "plan.parties if plan.model.is_federated",
        _ROLES + "a_holder_that_is_no_party_counts_as_a_recipient_of_a_federated_model",
    ),
    Fault(
        "roles: contributors' terms do not bind the roles",
        "mpc_service/contract/validation/roles.py",
        "if not terms.two_holders and not is_as_promised:",
        "if False:",
        _ROLES + "contributed_rows_get_only_the_roles_that_their_terms_allow",
    ),
    Fault(
        "roles: a node takes the plan's roles on trust",
        "parties/node/admission.py",
        "if plan.topology != expected:",
        "if False:",
        _ROLES + "the_front_end_cannot_change_the_roles_of_a_signed_job",
    ),
    Fault(
        "roles: the order of the parties chooses the holders",
        "mpc_service/contract/plan/roles.py",
        "*sorted(parties)",
        "*parties",
        _ROLES + "no_order_that_the_front_end_controls_moves_the_defaults",
    ),
    Fault(
        "roles: the dealer may hold shares",
        "mpc_service/contract/validation/plans.py",
        "if topology.named_dealer in topology.holders and plan.roles:",
        "if False:",
        _ROLES + "a_plan_with_unsound_roles_is_not_valid",
    ),
    Fault(
        "roles: a folder of an earlier release accepts any holders",
        "parties/node/policy.py",
        "if self.holders is None and topology.all_hold_shares:",
        "if self.holders is None:",
        _ROLES + "a_folder_of_an_earlier_release_accepts_only_what_it_knew",
    ),
    Fault(
        "roles: the fingerprint leaves out the default dealer",
        "mpc_service/contract/members/roster.py",
        "json.dumps(covered)",
        "json.dumps(cards)",
        _ROLES + "the_fingerprint_covers_the_new_choices_and_is_otherwise_as_it_was",
    ),
    Fault(
        "roles: an allowance covers other roles",
        "parties/node/allowances.py",
        '    "an analysis with": _roles,\n',
        "",
        _ROLES + "a_holder_without_data_gets_a_whole_study_and_an_allowance_covers_only_its_roles",
    ),
    Fault(
        "roles: a member of the core need not sign the result",
        "mpc_service/contract/receipts.py",
        "is_in_core = entry.node in topology.core",
        'is_in_core = entry.event == "opened"',
        _INPUT_ONLY + "a_result_needs_the_right_kind_of_receipt_from_each_owner",
    ),
    Fault(
        "roles: anyone can write a notice",
        "parties/node/notices.py",
        'if not is_signed(leader.public_key, "notice", [plan.hash, body.hex()], signature):',
        "if False:",
        _INPUT_ONLY + "a_notice_is_from_the_leader_for_one_owner_and_job_and_its_length_says_nothing",
    ),
    Fault(
        "roles: a secret model is used without its guardians",
        "mpc_service/contract/validation/plans.py",
        "set(stored.keepers) <= set(plan.parties)",
        "set(stored.holders) <= set(plan.parties)",
        _INPUT_ONLY + "every_use_of_a_secret_model_needs_its_guardians",
    ),
]
