"""A bank and an insurer with no common ID train trees that nobody sees, and score one applicant.

They link their rows by name and birth date, which each writes in its own way. No member learns who is scored.

The RAND Health Insurance Experiment stands in for their files, with made-up names. It installs with statsmodels.
"""

import numpy as np
import pandas as pd
from statsmodels.datasets import randhie

from mpc_service import Client

random = np.random.default_rng(0)
people = randhie.load_pandas().data.sample(1200, random_state=0, ignore_index=True)
people["claimed"] = (people.mdvis > 0).astype(int)
people["given"] = random.choice(["Zoë", "José", "Anne-Marie", "Søren", "Li", "Chloé"], len(people))
people["surname"] = random.choice(["Müller", "O'Brien", "García", "Nguyen", "van der Berg"], len(people))
people["born"] = pd.Timestamp("1950-01-01") + pd.to_timedelta(random.choice(18_000, len(people), replace=False), "D")

bank = people[["given", "surname", "born", "lncoins", "idp"]][:1100]
insurer = people[["given", "surname", "born", "physlm", "disea", "claimed"]][100:]
for name in ("given", "surname"):  # The insurer's system keeps capitals alone.
    capitals = insurer[name].str.replace("ø", "o").str.normalize("NFKD").str.upper()
    insurer = insurer.assign(**{name: capitals.str.replace("[^A-Z]", "", regex=True)})

with Client.local({"bank": bank, "insurer": insurer}) as client:
    linking = {"split": "columns", "id": ["given", "surname", "born"], "match": "approximate"}
    trees = client.run(
        {
            "data": {**linking, "label": {"column": "claimed", "type": "binary"}, "holdout": 0},
            "model": {"kind": "trees", "trees": 4, "depth": 2, "bins": 8},
            "release": "none",
        }
    )
    opened = client.run({"task": "serve", "model": {"id": trees.model_id}, "serve": {"queries": 100, "reasons": 2}})
    scorer = client.scorer(opened.result.id)

    applicant = people.iloc[500]
    looked_up = scorer.lookup(given=applicant.given, surname=applicant.surname, born=applicant.born)
    stranger = scorer.lookup(given="Nobody", surname="Known", born="1980-01-31")
    (from_a_form,) = scorer.explain(applicant[["lncoins", "idp", "physlm", "disea"]])

print(f"Linked {trees.result.rows:,} people.")
print("The applicant, from the owners' rows:", looked_up)
print("The same values, from a form:        ", from_a_form)
print("Someone who is not a customer:       ", stranger)
