"""What the members of an endpoint see of a query, and what its holders refuse."""

import hashlib
from unittest import mock

import numpy as np
import pytest
from support.cluster import work
from support.endpoints import Served, held_whole
from support.members import answer_of
from support.oracles import deal
from support.stored_models import by_columns, people, spec_of
from support.sweeps import slow_except
from support.traffic import uneven_kinds

from mpc_service.client.person import digests_of
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members import sealing, signing
from mpc_service.contract.models.cards import decoded
from mpc_service.contract.wire import queries
from mpc_service.contract.wire.queries import RefusedQueryError
from mpc_service.contract.wire.stubs.scoring_pb2 import Answers, Query
from parties.node.endpoints import Endpoints
from parties.node.models import Models
from parties.node.vault import Vault

ROW = {"a": 2.5, "ward": "y"}
_PUBLIC = ("admission", "opened selector")  # The heading's digest with each holder's verdict, and zeros.
_REPEATS = 6


def linked(cluster, kind="logistic", **terms):
    tables = by_columns(people(0))
    spec = spec_of(kind, release="none")
    stored = cluster.store(spec | {"data": spec["data"] | {"split": "columns", "id": "id"}}, tables)
    return Served(cluster, stored, tables, **terms)


def whole_views(served):
    """What each member has of the last query. A holder also has its part, decrypted, and the front end both bodies."""
    query = Query.FromString(served.query)
    views = {name: list(view) for name, view in served.views.items()}
    for name, home in zip(served.endpoint.holders, served.cluster.homes, strict=False):
        views[name].append(("part", queries.open_part(query.heading, query.parts[name], home.identity(), None)[0]))
    views["front end"] = [("part", query.parts[name].sealed[65:]) for name in sorted(query.parts)]  # After its key.
    views["front end"] += [("answer", sealed) for sealed in Answers.FromString(served.answers).sealed.values()]
    return views


@pytest.mark.parametrize("kind", slow_except(["logistic", "trees", "mlp"], "logistic"))
def test_each_member_sees_the_same_for_two_people_and_for_one_who_is_not_there(clusters, kind):
    """The messages have the same order and sizes. Their content is uniform, and new each time, or else is fixed."""
    with linked(clusters(2), kind, reasons=1) as served:
        lookups = [lambda key=key: served.scorer.lookup(id=key) for key in ("@20", "@150", "nobody")]
        rows = [lambda row=row: served.scorer.predict(row) for row in (ROW, {"a": None, "ward": "x"})]
        for askings in (lookups, rows):
            recorded = []
            for ask in askings:
                recorded.append([])
                for _ in range(_REPEATS):
                    ask()
                    recorded[-1].append(whole_views(served))
            for member in recorded[0][0]:
                by_person = [[views[member] for views in repeats] for repeats in recorded]
                shapes = {tuple((kind, len(data)) for kind, data in view) for views in by_person for view in views}
                assert len(shapes) == 1
                for views in by_person:
                    assert_says_nothing([message for view in views for message in view])


def assert_says_nothing(messages):
    assert not any(any(data) for kind, data in messages if kind == "opened selector")
    hidden = [(kind, data) for kind, data in messages if not kind.startswith(_PUBLIC)]
    assert uneven_kinds(hidden) == []
    words = np.frombuffer(b"".join(data[: len(data) // 8 * 8] for _, data in hidden), np.int64)
    assert len(np.unique(words)) == len(words)  # A mask that served two queries would repeat a word.


def test_the_answer_for_one_who_is_not_there_is_all_zeros(clusters):
    with (
        linked(clusters(2), reasons=2) as served,
        mock.patch("mpc_service.client.scorer.decoded", wraps=decoded) as read,
    ):
        for key in ("@195", "@3", "nobody", "@20"):  # Only the first party has one, and only the second another.
            served.scorer.lookup(id=key)
        index = served.endpoint.index
        (bucket,), (key,) = index.places(digests_of(served.plan, {"id": "@20"}))
        for crafted in (0, key + np.iinfo(np.int64).min):  # That of the gaps, and one with which a comparison wraps.
            served.scorer._ask_on_shares("lookup", 1, np.append(np.arange(index.buckets) == bucket, crafted))
    assert [call.args[1].any() for call in read.call_args_list] == [False, False, False, True, False, False]


def test_a_logistic_score_takes_at_most_twelve_rounds(clusters):
    with linked(clusters(2)) as served:
        served.scorer.predict(ROW)
        assert 0 < served.rounds <= 12


def test_the_holders_refuse_what_is_malformed_replayed_or_not_approved(clusters):
    key = signing.new_key()
    callers = {"ana": None, "bo": signing.public_text(signing.load_key(key).public_key())}
    with linked(clusters(2), queries=9, callers=callers) as served:
        scorer = served.scorer
        expected = scorer.predict_proba(ROW)
        answered = served.query
        with pytest.raises(RefusedQueryError, match="has had this query before"):
            served.call("POST", "", answered)
        changed = Query.FromString(answered)
        changed.heading.id = "0" * 32
        with pytest.raises(RefusedQueryError, match="its part was changed"):
            served.call("POST", "", changed.SerializeToString())
        with pytest.raises(RefusedQueryError, match="its share does not have the size"):
            scorer._ask_on_shares("predict", 1, np.zeros(3, np.int64))
        with pytest.raises(RefusedQueryError, match="a query has 1 to 1 rows"):
            scorer._ask("lookup", 0, [b"", b""])
        with pytest.raises(RefusedQueryError, match="have not approved this caller"):
            served.scorer_of("cy").predict(ROW)
        for wrong_key in (None, signing.new_key()):
            with pytest.raises(RefusedQueryError, match="not signed with the caller's key"):
                served.scorer_of("bo", wrong_key).predict(ROW)
        assert served.counts() == [1, 1]

        buckets = served.endpoint.index.buckets
        for start in ([0, 0], [1, 1], [2, -1], [1 + 2**62, -(2**62)]):
            with pytest.raises(RefusedQueryError, match="do not add up to a selector of one bucket"):
                scorer._ask_on_shares("lookup", 1, np.pad(start, (0, buckets - 1)))
        assert served.counts() == [5, 5]
        np.testing.assert_allclose(served.scorer_of("bo", key).predict_proba(ROW), expected, atol=1e-5)

        Endpoints(clusters(2).homes[1]).close(served.plan.id, "it has had enough", "its owner")
        with pytest.raises(RefusedQueryError, match="closed: it has had enough"):
            scorer.predict(ROW)
        assert [kind for kind, _ in served.views["site0"]] == ["admission from 1"]  # The other holder stops too.
        assert not list((clusters(2).homes[1].path / "endpoints").iterdir())


def test_the_front_end_cannot_pair_a_callers_share_with_one_of_its_own(clusters):
    """The check of the selector would then open the caller's share, and the other holder would learn the bucket."""
    with linked(clusters(2)) as served:
        holder = served.scorer._holders[1]
        with mock.patch.object(served, "call", side_effect=InterruptedError) as call, pytest.raises(InterruptedError):
            served.scorer.lookup(id="@20")
        query = Query.FromString(call.call_args.kwargs["content"])
        forged = bytes(16 + 8 * (served.endpoint.index.buckets + 1))
        for commits in (False, True):
            if commits:
                query.heading.commitments[holder.name] = hashlib.sha256(forged).digest()
            context = queries._context(query.heading, holder.name)
            query.parts[holder.name].sealed = sealing.seal(holder.sealing_key, forged, context)
            with pytest.raises(RefusedQueryError) as refusal:
                served.call("POST", "", query.SerializeToString())
            assert "opened selector" not in dict(served.views[holder.name])
            assert "its part was changed" in str(refusal.value) or "had this query before" in str(refusal.value)


def test_the_front_end_cannot_pass_off_an_answer_and_a_holder_refuses_a_malformed_ciphertext(clusters):
    spec = spec_of("linear")
    spec["data"]["features"] = spec["data"]["features"] | {"a": {"type": "number", "range": [-10, 10]}}
    stored, _ = held_whole(clusters(2), spec, deal(people(0), 1, 1))
    with Served(clusters(2), stored) as served:
        scorer = served.scorer
        scorer.predict(ROW)
        earlier_answer = mock.patch.object(served, "call", return_value=served.answers)
        with earlier_answer, pytest.raises(ServiceError, match="not the answer of site0 to this query"):
            scorer.predict(ROW)
        sound = scorer._encryption.encrypt(np.ones((1, served.endpoint.inputs.width + 1), np.int64))
        for malformed in (b"", sound[:-1], sound + sound, b"\xff" * len(sound)):
            with pytest.raises(RefusedQueryError, match="a ciphertext is not valid"):
                scorer._ask("predict", 1, [malformed])
        assert served.counts() == [1]


def test_lookups_wait_for_an_owner_who_enforces_the_limits_and_need_their_caller_among_its_recipients(clusters):
    cluster = clusters(2)
    with linked(cluster) as served:
        home = cluster.homes[1]
    for number, (policy, state) in enumerate(
        [
            ("disclosure: enforce", "pending"),
            ("disclosure: enforce\ntasks: [serve]", "approved"),
            ("recipients: [analyst]", "rejected"),
            ("recipients: [ana]", "approved"),
        ]
    ):
        home.write("policy.yaml", f"auto_approve: all\n{policy}".encode())
        assert answer_of(home, served.plan.model_copy(update={"id": f"job-{number}"})).state == state
    home.write("policy.yaml", b"auto_approve: all\nrecipients: [analyst]")
    by_default_token = served.plan.model_copy(update={"id": "job-default", "requester": "analyst"})
    assert "a token named analyst" in answer_of(home, by_default_token).reason


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "rows"])
def test_what_an_owner_withdraws_while_the_job_runs_is_not_served(clusters, what):
    cluster = clusters(2)
    with linked(cluster) as served:
        plan = served.plan.model_copy(update={"id": "job-later"})
    Endpoints(cluster.homes[1]).close(served.plan.id, "it is done", "its owner")

    def task(home, open_=Endpoints.open):
        def withdrawing(*arguments):
            if home.path.name == "site1":
                Models(home).remove(plan.stored.id, "its owner") if what == "model" else Vault(home).remove("data")
            open_(*arguments)

        with mock.patch.object(Endpoints, "open", withdrawing):
            assert not work(home, plan).failure
        return Endpoints(home).all()[0].closed

    assert cluster.on_nodes(task)[:2] == ["", "it withdrew the model or its rows"]
