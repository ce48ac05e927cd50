"""One session's answers to an endpoint's queries. The holders run this on their shares, and the dealer on blanks."""

from mpc_service.contract.errors import required
from mpc_service.contract.models.cards import Output
from mpc_service.contract.plan.endpoint import INPUT_PRECISION, PEOPLE, SERVED, TYPICAL, Endpoint
from parties.engine.fixed import Fixed
from parties.engine.lookup import SecretTable, selects_one
from parties.engine.ring import Ring, blank
from parties.engine.session import Session
from parties.engine.shared import Shared
from parties.learning.evaluation.scoring import prediction_scale
from parties.learning.kinds import learner_of
from parties.learning.serving.reasons import ranked_reasons, with_variants
from parties.learning.serving.standardising import Standardiser
from parties.learning.table.pooled import Outputs
from parties.tensor import SecretTensor, kept_where

Words = dict[str, Ring]  # A holder's shares of the arrays of a layout. The dealer has none.


class Answering:
    """A model that is ready on shares. It is masked once, and every query draws new masks for all else."""

    def __init__(self, session: Session, endpoint: Endpoint, served: Words) -> None:
        self._session = session
        self._endpoint = endpoint
        card = endpoint.card
        kept = self._tensors(endpoint.served, served)
        values = {name.removeprefix(SERVED): tensor for name, tensor in kept.items()}
        self._standardise = Standardiser(endpoint, values) if endpoint.terms.predict else None
        self._model = learner_of(card).scorer(card, values)
        self._link = learner_of(card).link(card, values, has_label=False)
        self._to_prediction = prediction_scale(card, values)
        self._typical = kept.get(TYPICAL)
        self._people = SecretTable(kept[PEOPLE].number.ring, endpoint.index.buckets) if PEOPLE in kept else None

    def answer(self, kind: str, rows: int, query: Words) -> Words | None:
        """Give this holder's re-randomised shares of the answer, or None if the query's selector is not sound."""
        given = self._tensors(self._endpoint.query_layout(kind, rows), query)
        is_sound = True
        if kind == "lookup":
            is_sound = selects_one(self._session, given["selector"].number.ring)
            outputs = self._looked_up(given["selector"], given["key"])
        else:
            inputs, is_far = required(self._standardise)(given["values"], given["cases"])
            outputs = self._scored(inputs) | ({} if is_far is None else {"far": is_far})

        layout = self._endpoint.answer_layout(kind, rows)
        shares = {name: outputs[name].number.at(output.precision).ring.share for name, output in layout.items()}
        if self._session.is_dealer:
            return {}
        renewed = {name: share + self._session.zero(share.shape) for name, share in shares.items()}
        return renewed if is_sound else None

    def _looked_up(self, selector: SecretTensor, key: SecretTensor) -> Outputs:
        """Score the person. For one who is not there the work is the same, and the answer is all zeros."""
        entry = required(self._people).read(selector.number.ring, key.number.ring)
        found = SecretTensor(Fixed(entry, 0, 0))[:, :1]
        outputs = self._scored(SecretTensor(Fixed(entry, INPUT_PRECISION, INPUT_PRECISION))[:, 1:])
        gates = found.reshape(1).expand((len(outputs),))
        return dict(zip(outputs, kept_where(gates, list(outputs.values())), strict=True)) | {"found": found}

    def _scored(self, inputs: SecretTensor) -> Outputs:
        if self._typical is None:
            return {"scores": self._to_prediction(self._scores(inputs))}
        scores = self._scores(with_variants(self._endpoint, inputs, self._typical)).settled()
        by_variant = scores.reshape(len(inputs), -1, scores.size(1))
        return {"scores": self._to_prediction(by_variant[:, 0]), "reasons": ranked_reasons(self._endpoint, by_variant)}

    def _scores(self, inputs: SecretTensor) -> SecretTensor:
        return self._link(self._model(inputs), inputs[:, :1])

    def _tensors(self, layout: dict[str, Output], words: Words) -> Outputs:
        tensors = Outputs()
        for name, (shape, precision) in layout.items():
            share = blank(shape) if self._session.is_dealer else words[name]
            tensors[name] = SecretTensor(Fixed(Shared(self._session, share), precision, precision))
        return tensors
