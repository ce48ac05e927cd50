"""An owner's sums over its texts. The privacy guarantee of a language model rests on their sensitivity."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from support.cluster import enrol_with_data, offer, plan_of
from support.language import POSITIONS, as_chats, language_job, pinned, restaurants

from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION, releases_of
from parties.data.checking import CheckedTable
from parties.data.passages import repeated_passages
from parties.data.text_units import own_texts
from parties.node.vault import Vault
from parties.privacy.clipping import GRADIENT_SCALE, clipped_words

TABLE = restaurants(12)
LONGEST_PERSON = pd.DataFrame({"person": "long", "age": 50, "prompt": "x " * 900, "text": ["word " * 5000] * 40})
PEOPLE = {"unit": "person", "rows_per_unit": 6}


class Owner:
    """One owner's side of a job, with the windows that its network is run on."""

    def __init__(self, home, job, table, device="cpu"):
        from parties.learning.language.sums import LanguageSums

        if isinstance(table, pd.DataFrame):
            table.to_csv(home.path / "given.csv", index=False)
            table = home.path / "given.csv"
        schema = offer(home, "data", table).model_copy(update={"rows": 100})
        self.plan = plan_of(job, {party: {"data": schema} for party in ("north", "south")})
        snapshot = Vault(home).read("data", Vault(home).fingerprint("data"))
        self.table = CheckedTable(self.plan, "north", snapshot, "secret", None)
        self.texts = own_texts(self.plan, self.table)
        self.sums = LanguageSums(self.plan, self.texts, device, random.Random(0))
        self.network = self.sums._terms.value.network
        self.windows = []
        logits = self.network.logits
        self.network.logits = lambda window: self.windows.append(window) or logits(window)
        self.parameters = np.random.default_rng(0).normal(0, 0.1, self.plan.model.parameters)

    def gradients(self):
        return self.sums.clipped_sum(self.parameters, np.arange(self.sums.units)) * 2.0**-GRADIENT_SCALE

    def scores(self):
        units = np.arange(self.sums.scorable_units)
        return self.sums.scored_sum(self.parameters, units) * 2.0**-SUM_PRECISION


@pytest.fixture(scope="module")
def owner(tmp_path_factory, base_models):
    home = enrol_with_data(tmp_path_factory.mktemp("texts"), TABLE, TABLE)[0]

    def make(table=TABLE, family="llama", model=None, data=None, device="cpu", **keys):
        data = ({"holdout": 0} if "task" not in keys else {}) | (data or {})
        job = language_job(pinned(base_models(family), **{"context": 64} | (model or {})), data=data, **keys)
        return Owner(home, job, table, device)

    return make


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_longest_person_moves_the_gradients_by_the_clip_and_the_work_by_the_caps(owner, family):
    without = owner(family=family, privacy=PEOPLE)
    with_them = owner(pd.concat([TABLE, LONGEST_PERSON]), family, privacy=PEOPLE)
    moved = np.linalg.norm(with_them.gradients() - without.gradients())
    sensitivity = releases_of(with_them.plan)["steps"].sensitivity
    assert 0.999 * sensitivity < moved <= sensitivity
    assert len(with_them.windows) - len(without.windows) == 6 * 4
    assert max(len(window.tokens) for window in with_them.windows) == 64


def test_each_units_gradient_is_what_it_would_be_alone_to_the_last_bit(owner):
    together = owner()
    alone = [together.sums.clipped_sum(together.parameters, np.array([unit])) for unit in range(12)]
    assert np.array_equal(np.sum(alone, axis=0) * 2.0**-GRADIENT_SCALE, together.gradients())


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e30])
def test_whatever_the_network_gives_for_one_person_the_sums_move_within_their_sensitivity(owner, factor):
    def spoilt(table, **keys):
        own = owner(table, privacy=PEOPLE, **keys)
        logits = own.network.logits
        own.network.logits = lambda window: logits(window) * (factor if len(window.tokens) == 64 else 1)
        return own

    both = pd.concat([TABLE, LONGEST_PERSON])
    assert np.linalg.norm(spoilt(both).gradients() - spoilt(TABLE).gradients()) <= 0.1
    scored = spoilt(both, task="evaluate")
    moved = np.linalg.norm(scored.scores() - spoilt(TABLE, task="evaluate").scores())
    assert (
        0.99 * releases_of(scored.plan)["metrics"].sensitivity
        < moved
        <= releases_of(scored.plan)["metrics"].sensitivity
    )


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1, 1e30, 1e200])
def test_clipped_words_are_never_longer_than_the_clip(scale):
    gradients = np.random.default_rng(0).standard_cauchy((50, 1000)) * scale
    for gradient in gradients:
        assert sum(int(word) ** 2 for word in clipped_words(gradient, 0.1)) <= (0.1 * 2**GRADIENT_SCALE) ** 2


@pytest.mark.parametrize("task", [{}, {"task": "evaluate"}])
def test_no_rule_or_code_changes_the_windows_that_are_worked_on(owner, task):
    table = pd.concat([TABLE, LONGEST_PERSON.assign(age=range(40, 80))])
    held_out = {} if task else {"holdout": 0.4}
    runs = []
    for rules in ({}, {"where": ["age == 55"]}, {"where": ["person == 'nobody'"]}, {"missing": [TABLE.text[0]]}):
        own = owner(table, privacy=PEOPLE, data=rules | held_out, **task)
        sums = [own.scores()] if task else [own.scores(), own.gradients()]
        runs.append((own.windows, np.concatenate(sums)))
    (windows, sums), *others = runs
    assert windows and all(own_windows == windows for own_windows, _ in others)
    assert all(not np.array_equal(own_sums, sums) for _, own_sums in others)
    assert not others[1][1].any()


def test_a_person_is_held_out_whole_and_as_the_audit_takes_them_to_be(owner):
    own = owner(restaurants(90), privacy=PEOPLE, data={"holdout": 0.5})
    lines = sorted(row.line for unit in own.texts.scorable for row in unit)
    assert lines == (np.flatnonzero(own.table.held) + 2).tolist()
    people = restaurants(90).person
    assert 0 < len(lines) < 90 and not set(people[own.table.held]) & set(people[~own.table.held])


def test_an_empty_text_adds_nothing_and_an_empty_prompt_makes_a_document(owner):
    empty = pd.DataFrame({"person": "e", "age": 30, "prompt": ["a prompt", ""], "text": ["", " "]})
    assert np.array_equal(owner(pd.concat([TABLE, empty])).gradients(), owner().gradients())
    no_prompts = TABLE.assign(prompt="")
    assert np.array_equal(owner(no_prompts).gradients(), owner(no_prompts, form="documents").gradients())


def test_only_the_assistants_messages_are_learnt_and_a_broken_chat_is_left_out(owner, tmp_path):
    path = as_chats(TABLE[:1], tmp_path / "chats.jsonl")
    roles = ["system", "user", "assistant", "user", "assistant"]
    chats = [[{"role": role, "content": f"{role} {place}"} for place, role in enumerate(roles)], [{"role": "robot"}]]
    with path.open("a") as file:
        file.writelines(json.dumps({"person": "x", "messages": chat}) + "\n" for chat in chats)
    own = owner(path, form="chat", model={"context": 128})
    own.gradients()
    prompter = own.network.generator.prompter
    learnt = [prompter.text(window.tokens[-window.targets :]) for window in own.windows]
    assert sorted(learnt) == sorted([TABLE.text[0], "assistant 2", "assistant 4"])
    assert own.table.faulty_rows == 1 and "holds what is no chat" in own.table.notes[0]


def test_a_few_shot_prompt_has_the_jobs_examples_and_one_row(owner):
    own = owner(model={"examples": {"Mill": "A mill.", "Eagle": "An eagle."}}, task="evaluate")
    own.scores()
    read = [own.network.generator.prompter.text(window.tokens) for window in own.windows]
    assert read == [f"Mill\nA mill.\n\nEagle\nAn eagle.\n\n{row.prompt}\n{row.text}" for row in TABLE.itertuples()]
    with pytest.raises(InputError, match=f"passes the {POSITIONS} which the base model reads"):
        owner(model={"examples": {"Mill": "x " * 200}}, task="evaluate")


def test_a_few_shot_chat_has_its_examples_after_its_system_message(owner, tmp_path):
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    (path := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    own = owner(path, form="chat", model={"examples": {"Q": "A"}, "context": 40}, task="evaluate")
    own.scores()
    (window,) = own.windows
    assert (
        own.network.generator.prompter.text(window.tokens) == "system\ns\nuser\nQ\nassistant\nA\nuser\nu\nassistant\na"
    )


@pytest.mark.parametrize(("form", "example"), [("pairs", "Q\nA\n\n"), ("chat", "user\nQ\nassistant\nA")])
def test_a_long_prompt_is_shortened_and_its_examples_are_not(owner, tmp_path, form, example):
    table = TABLE[:1].assign(prompt="x " * 300 + "end")
    if form == "chat":
        table = as_chats(table, tmp_path / "chat.jsonl")
    own = owner(table, form=form, model={"examples": {"Q": "A"}}, task="evaluate")
    own.scores()
    (window,) = own.windows
    read = own.network.generator.prompter.text(window.tokens)
    assert read.startswith(example) and "x end\n" in read and read.endswith(TABLE.text[0])


def test_a_lack_of_memory_or_of_a_gpu_shows_before_any_row_is_read(owner, monkeypatch):
    import torch

    def exhaust(*_):
        torch.empty(2**50)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ServiceError, match="install a build for CUDA"):
        owner(device="cuda")
    monkeypatch.setattr("parties.learning.language.network.AdaptedNetwork.logits", exhaust)
    with pytest.raises(InputError, match="does not fit in its memory"):
        owner()


def test_a_passage_that_several_people_share_is_shown_and_one_persons_repeats_are_not(owner):
    copied = "Call Dr Okafor on 555 0199 about the biopsy of the left lung."
    texts = [
        f"Well. {copied}",
        f"{copied.upper()} Fine.",
        copied.replace("lung", "lungs"),
        *["Only this person writes this."] * 3,
    ]
    own = owner(pd.DataFrame({"person": list("abcddd"), "text": texts}), form="documents", privacy=PEOPLE)
    summary, *passages = repeated_passages(own.plan.job, own.texts.training)
    assert "exactly or nearly: 1." in summary
    assert passages == [f"In 3 units, as on lines 2, 3, 4: {copied}"]
