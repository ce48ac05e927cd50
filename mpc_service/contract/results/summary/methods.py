"""Writes the methods paragraphs of a paper from the plans that ran, so that they say what was done and no more."""

from collections.abc import Iterable, Iterator, Sequence

from mpc_service.contract.errors import required
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import NO_TERM, BinaryLabel, NumberFeature
from mpc_service.contract.job.design import level_name
from mpc_service.contract.job.resolved import ResolvedSurvivalLabel
from mpc_service.contract.job.rule_texts import rule_text
from mpc_service.contract.kinds.language import example_pairs
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.linkage import rule_of
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.results.summary.formatting import counted
from mpc_service.contract.results.summary.performance import class_names
from mpc_service.contract.stats.values import StatisticResult

_MOST_LISTED = 20
_POOLED_FOLDS = "The metrics are of all folds' predictions together, and the estimates are from a fit to all rows."


def of_analysis(result: Result, plan: Plan) -> str:
    """Describe one analysis: its rows, its model or its statistics, and its validation.

    The result says which of the planned steps came to nothing.
    """
    parts = [_rows(plan), _missing_values(plan), _clamping(result), _outcome(plan)] if plan.job.reads_rows else []
    if plan.job.statistics:
        parts.append(_statistics(result, plan))
    elif plan.job.data.text_label:
        parts += [_language_model(plan), _validation(result, plan)]
    elif plan.job.trains:
        parts += [_model(plan), _inference(result, plan), _heterogeneity(result, plan), _validation(result, plan)]
    else:
        parts.append(_stored_model(plan))
    if plan.job.privacy:
        parts.append(_privacy(plan))
    return " ".join(sentence for part in parts for sentence in part)


def of_study(study: StudyResult, plans: Sequence[Plan]) -> str:
    """Describe what the analyses of a study have in common. `plans` are those of the analyses that succeeded."""
    count = len(study.analyses) + len(study.failures)
    sentences = [f"The study had {count} {'analysis' if count == 1 else 'analyses'}."]
    if study.adds_to:
        sentences.append(f"It adds to an earlier one, {study.adds_to}.")
    if study.failures:
        sentences.append(f"There is no result of {_listed(study.failures)}.")
    if study.likelihood_ratio_tests:
        sentences.append("Nested models of the same rows were compared by likelihood-ratio tests.")
    if not all(plan.job.privacy for plan in plans):
        sentences.append("No p-value is adjusted for multiple testing.")
    if plans:
        sentences.append(setting(plans, list(study.analyses.values())))
    if study.privacy:
        budget = f"epsilon {study.privacy.epsilon:g} and delta {study.privacy.delta:g}"
        sentences.append(f"All the results together are differentially private at {budget}.")
    return " ".join(sentences)


def setting(plans: Sequence[Plan], results: Sequence[Result]) -> str:
    """Say who computed, with which software, and under which protection."""
    parties = dict.fromkeys(party for plan in plans for party in plan.parties)
    sentences = [
        f"The parties ({', '.join(parties)}) computed the results together by secure multi-party computation on "
        f"secret shares, with {_software(plans, results)}."
    ]
    sentences += dict.fromkeys(result.trust.statement for result in results if result.trust)
    limits = {result.disclosure.enforced for result in results if result.disclosure}
    if limits == {True}:
        sentences.append("Disclosure limits were enforced, which withhold figures that describe very few rows.")
    elif limits:
        where = "In some analyses the" if True in limits else "The"
        sentences.append(f"{where} disclosure limits were checked, but not enforced.")
    return " ".join(sentences)


def _software(plans: Sequence[Plan], results: Sequence[Result]) -> str:
    """Name the version that the parties ran, as their receipts state it. It need not be the one that runs here."""
    entries = [entry for result in results for entry in required(result.receipts).entries]
    versions = dict.fromkeys(entry.details.get("version") for entry in entries)
    formats = f"plan format {_listed(dict.fromkeys(str(plan.format) for plan in plans))}"
    if None in versions:
        return f"a release of mpc-service that did not record its version ({formats})"
    return f"mpc-service {_listed(map(str, versions))} ({formats})"


def _rows(plan: Plan) -> Iterator[str]:
    data = plan.job.data
    owners = _listed([*plan.sources, *(["individual contributors"] if plan.contributed else [])])
    if plan.by_columns:
        yield f"The columns of the data set {data.dataset!r} at {owners} were linked on {_listed(data.keys)}."
        if data.is_approximate:
            yield f"Two rows were matched, one to one and the closest first, if {rule_of(data)}."
    else:
        yield f"The rows came from the data set {data.dataset!r} at {owners}."
    models = [plan, plan.propensity] if plan.propensity else [plan]
    if derivations := dict.fromkeys(text for model in models for text in _derivations(model.job.data)):
        yield f"These columns were derived: {'; '.join(derivations)}."
    if data.where:
        yield f"A row was included if it met all of: {'; '.join(map(rule_text, data.where))}."
    if data.unlinkable == "drop":
        yield f"Rows whose identifier was missing{'' if data.distinct else ' or repeated'} were excluded."
    if data.distinct:
        yield f"Rows counted as one person's if {rule_of(data)}, and only the first eligible one was used."


def _missing_values(plan: Plan) -> Iterator[str]:
    job = plan.job
    if job.drops_incomplete_rows:
        yield "Rows that lacked a value in any of the analysis's columns were excluded."
        return
    if job.data.label and not job.predicts:
        needed = ["an outcome", *(["a treatment"] if job.data.propensity else [])]
        needed += [f"a value of {own.column}" for own in job.data.numbers_by_role.values()]
        yield f"Rows without {_listed(needed, 'or')} were excluded."
    if job.data.text_label:
        return
    if job.statistics:
        yield "A missing value was left out of the statistics of its own column."
    elif job.imputes_multiply:
        yield (
            f"Other missing values were imputed {job.data.imputation_count} times within each site, by chained "
            "equations with predictive mean matching on the other predictors and the outcome. The estimates were "
            "pooled by Rubin's rules, with Barnard and Rubin's degrees of freedom."
        )
    elif plan.model.kind.keeps_missing_values:
        yield "A missing predictor was sent to one side of each split."
    else:
        yield "A missing number was replaced by the training rows' mean, and a missing category was a level of its own."


def _clamping(result: Result) -> Iterator[str]:
    if columns := dict.fromkeys(entry.column for entry in result.changes or [] if entry.change == "clamped"):
        yield f"Any values of {_listed(columns)} beyond the analysis's range for them were set to its nearest end."


def _outcome(plan: Plan) -> Iterator[str]:
    label = plan.job.data.label
    if isinstance(label, ResolvedSurvivalLabel):
        start = f", from {label.start} on" if label.start else ""
        rounded = f", rounded up to multiples of {label.step:g}" if label.step else ""
        yield (
            f"The time of follow-up was {label.column}{start}{rounded}, and was censored at {label.range[1]:g} at the "
            f"latest. An event was {label.event} = {_levels(label.positive)}."
        )
    elif isinstance(label, BinaryLabel):
        yield f"The outcome was {label.column} = {_levels(label.positive)}, against {_levels(label.negative)}."


def _derivations(data: Data) -> list[str]:
    """Define each derived column that the job uses. Those that a formula adds are defined by the formula."""
    nested = [name for expression in data.expressions for name, _ in expression.derived]
    used = set(map(fold, [*data.derived_columns, *nested]))
    definitions = {name: rule_text(text) for name, text in data.definitions if fold(name) in used - {NO_TERM}}
    for name, feature in (data.features or {}).items():
        term = getattr(feature, "term", None)
        if term and term != f"rcs({name})":
            definitions.pop(name, None)
    return [f"{name} as {text}" for name, text in definitions.items() if name != text]


def _statistics(result: Result, plan: Plan) -> Iterator[str]:
    plain = []
    is_exact = not plan.job.privacy
    for name, asked in plan.job.statistics.items():
        by = f" by {asked.by}" if asked.by else ""
        is_tested = _has_test(required(result.statistics)[name])
        if asked.kind == "table_one":
            yield (
                f"Baseline characteristics were described{by}: numbers by their mean, standard deviation, median and "
                "quartiles, and categories by counts and percentages."
            )
            if is_tested:
                yield (
                    "The groups were compared by standardised mean differences, by Welch's t-test or, if there were "
                    "more than two, one-way ANOVA for numbers, and by Pearson's chi-square test for categories, with "
                    "Yates's correction in a 2 by 2 table."
                )
        elif asked.kind == "survival":
            intervals = ", with Greenwood's 95% confidence intervals on the log-log scale" if is_exact else ""
            test = " The groups were compared by the log-rank test." if is_tested else ""
            yield f"Survival was estimated{by} with the Kaplan-Meier method{intervals}.{test}"
        elif asked.kind == "incidence":
            test = " The groups were compared by Gray's test." if is_tested else ""
            yield (
                f"The cumulative incidence of each of those events was estimated{by} with the Aalen-Johansen "
                f"method, which takes the others as competing risks.{test}"
            )
        else:
            plain.append(asked.description)
    if plain:
        yield f"These statistics were computed: {'; '.join(plain)}."


def _has_test(found: StatisticResult) -> bool:
    """Tell whether a statistic's groups were compared. Hidden figures, or too few events, can leave it no test."""
    if found.table:
        return any(column.test for column in found.table.columns.values())
    if found.causes:
        return any(cause.gray for cause in found.causes.values())
    return found.log_rank is not None


def _model(plan: Plan) -> Iterator[str]:
    job = plan.job
    data = job.data
    settings = plan.model.settings
    title = plan.model.kind.full_title(plan.design)
    if job.formula:
        what = f"with the formula {job.formula}"
    else:
        products = [f"the interaction of {left} and {right}" for left, right in data.interactions]
        what = f"of {required(data.label).column} on {_listed([*(data.features or {}), *products])}"
    yield f"{'An' if title[0] in 'aeiou' else 'A'} {title} {what} was fitted to the pooled rows{_fitting(plan)}."
    yield from _forms(data)
    if plan.stored:
        yield f"Training went on from the model {plan.stored.id}."
    if "rcs(" in f"{job.formula} {data.propensity}":
        yield "The function rcs is a restricted cubic spline with the knots that it lists."
    if plan.model.kind.orders_classes:
        yield f"The classes were taken in the order {' < '.join(class_names(plan))}."
    if data.exposure:
        yield f"The logarithm of {data.exposure.column} was the offset."
    if data.offset:
        yield f"The offset was {data.offset.column}."
    if isinstance(data.label, ResolvedSurvivalLabel):
        yield f"Ties were handled by {(settings.ties or 'breslow').capitalize()}'s method."
        if data.label.strata:
            yield f"The baseline hazard was stratified by {_listed(data.label.strata)}."
    if settings.firth:
        yield "The likelihood had Firth's penalty."
    if settings.l2:
        yield f"A ridge penalty of {settings.l2:g} was applied to the standardised inputs."
    if settings.class_weight:
        yield "The classes were weighted to count equally."
    if data.propensity:
        yield (
            "The rows had stabilised inverse-probability weights from the logistic propensity model "
            f"{data.propensity}, which the standard errors take as known. Balance was assessed by standardised mean "
            "differences before and after weighting."
        )
    elif weights := data.numbers_by_role.get("weights"):
        yield f"The rows had the sampling weights in {weights.column}."


def _language_model(plan: Plan) -> Iterator[str]:
    job = plan.job
    settings = plan.model.settings
    what = f"to predict {required(job.data.label).column}" + (f" from {job.data.prompt}" if job.data.prompt else "")
    adapter = f" with the adapter {plan.stored.id}" if plan.stored else ""
    if job.trains:
        yield (
            f"The language model {settings.base}{adapter} was fine-tuned {what}, with LoRA of rank {settings.rank}, by "
            f"federated DP-SGD in {counted(plan.model.steps, 'step')} on Poisson samples of about "
            f"{job.training.batch_size} rows, with gradients clipped to a norm of {job.training.clip:g}."
        )
    else:
        examples = f", after {counted(len(example_pairs(job)), 'public example')}" if settings.examples else ""
        yield f"The language model {settings.base}{adapter} was prompted {what}{examples}."
    yield f"Texts were cut into windows of {settings.context:,} tokens, with up to {settings.windows} read of a row."
    if job.is_scored:
        most = required(job.privacy).tokens_per_unit
        yield f"Performance was the perplexity, in which a privacy unit weighed at most {most:,} tokens."


def _forms(data: Data) -> Iterator[str]:
    """Name the numbers that are not taken as they are, which neither a formula nor a list of features need show."""
    numbers = {name: own for name, own in (data.features or {}).items() if isinstance(own, NumberFeature)}
    if logged := [name for name, own in numbers.items() if own.transform]:
        yield f"The natural logarithm was taken of {_listed(logged)}."
    if binned := [f"{name} at {_listed(map(level_name, own.bins))}" for name, own in numbers.items() if own.bins]:
        yield f"Numbers were cut into bins that include their lower edge: {'; '.join(binned)}."


def _fitting(plan: Plan) -> str:
    settings = plan.model.settings
    training = plan.job.training
    if training.epochs:
        method = "differentially private gradient descent (DP-SGD)" if plan.job.privacy else "gradient descent"
        return f" by {method}, in {counted(training.epochs, 'epoch')} with batches of {training.batch_size} rows"
    if settings.trees:
        return f", with {counted(settings.trees, 'tree')} of depth {settings.depth}"
    penalised = "penalised " if settings.firth or settings.l2 else ""
    weighted = "weighted " if plan.job.data.weights or settings.class_weight else ""
    if plan.model.kind.is_least_squares:
        return f" by {penalised}{weighted}least squares"
    return f" by maximum {penalised}{weighted}{'partial ' if plan.design.survival else ''}likelihood"


def _inference(result: Result, plan: Plan) -> Iterator[str]:
    if result.gate and not result.gate.passed:
        yield "The model failed the release gate, so none of its estimates were released."
        return
    if not plan.model.by_newton or not plan.releases_model:
        return
    settings = plan.model.settings
    if plan.job.data.group:
        where = "" if plan.by_columns else " within each site"
        errors = f"cluster-robust standard errors, clustered by {plan.job.data.group}{where}"
    elif plan.model.card.has_sandwich_errors:
        errors = "Lin and Wei's robust standard errors" if plan.design.survival else "robust (HC0) standard errors"
    else:
        errors = "model-based standard errors"
    yield f"The 95% confidence intervals and two-sided p-values are Wald's, from {errors}."
    if plan.format >= 6 and any(len(places) > 1 for places in plan.design.terms.values()):
        pooled = ", pooled over the imputations by the method D1" if plan.job.imputes_multiply else ""
        yield f"A term with several coefficients had a joint Wald test{pooled}."
    if settings.contrasts:
        contrasts = _listed(f"{text} ({name})" for name, text in settings.contrasts.items())
        yield f"These linear combinations of the coefficients were estimated: {contrasts}."
    trend_tests = result.model.proportional_hazards if result.model else None
    if any(test.p is not None for test in (trend_tests or {}).values()):
        yield "Proportional hazards were checked by score tests of a trend in time, on the Kaplan-Meier scale."


def _heterogeneity(result: Result, plan: Plan) -> Iterator[str]:
    term = plan.model.settings.heterogeneity
    if not term:
        return
    found = result.model.heterogeneity if result.model else None
    if not found:
        yield f"A meta-analysis of the sites' coefficients of {term} was planned, but too few sites had an estimate."
        return
    yield (
        f"The model was also fitted at each site, and the sites' coefficients of {term} were pooled in DerSimonian "
        "and Laird's random-effects meta-analysis, with Cochran's Q and I²."
    )
    if (sites := found.test.df + 1) < len(plan.sources):
        yield f"Only {sites} of the {len(plan.sources)} sites had an estimate, and the meta-analysis is of those alone."


def _validation(result: Result, plan: Plan) -> Iterator[str]:
    data = plan.job.data
    together = f" The rows of each {data.group} stayed together." if data.group else ""
    if data.folds and not result.metrics:
        yield "Cross-validation was planned, but gave no metrics."
    elif data.folds == "party":
        yield f"Performance was cross-validated by leaving out one site at a time. {_POOLED_FOLDS}"
    elif data.folds:
        yield f"Performance was cross-validated in {data.folds} random folds.{together} {_POOLED_FOLDS}"
    if data.holdout_rule:
        yield f"A row was held out of the fit, to measure performance, if {rule_text(data.holdout_rule)}."
    elif data.holdout_fraction:
        yield f"A random {100 * data.holdout_fraction:g}% of the rows were held out of the fit, to measure performance."


def _stored_model(plan: Plan) -> Iterator[str]:
    done = {"evaluate": "evaluated on these rows", "predict": "applied to these rows", "release": "released"}
    done["serve"] = "opened for scoring"
    yield f"The {plan.model.kind.title} {plan.model.card.id} was {done[plan.job.task]}."


def _privacy(plan: Plan) -> Iterator[str]:
    privacy = required(plan.job.privacy)
    is_gaussian = required(plan.noise).kind == "gaussian"
    budget = f"epsilon {privacy.epsilon:g}" + (f" and delta {privacy.delta:g}" if is_gaussian else "")
    yield (
        f"{'Gaussian' if is_gaussian else 'Laplace'} noise made the result differentially private at {budget}, for "
        f"each {privacy.unit or 'row'}."
    )


def _levels(values: Iterable[str | float]) -> str:
    return _listed(map(level_name, values), "or")


def _listed(items: Iterable[str], conjunction: str = "and") -> str:
    """Join items as a sentence does. The end of a very long list is counted."""
    texts = list(items)
    if len(texts) > _MOST_LISTED:
        texts[_MOST_LISTED - 1 :] = [f"{len(texts) - _MOST_LISTED + 1:,} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))
