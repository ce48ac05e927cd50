"""Made-up people whose names are as unevenly common as real ones, and records of them with errors."""

import collections
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa

from mpc_service.common.identifiers import digests
from mpc_service.contract.job.matching import Matching
from parties.engine.tags import Identifiers

ID = ["given", "surname", "born", "postcode", "town", "street"]
ONE_COLUMN = Matching(1, 1)


def identifiers(*columns):
    """The IDs of slots, from a list of texts for each column. An empty text is no value."""
    hashed = np.array([digests(pa.array(list(column), pa.large_string())) for column in columns])
    return Identifiers(hashed, np.array([[text != "" for text in column] for column in columns]))


def population(count, seed=0, variety=1.0):
    """People with a number each. `variety` scales how many names and places there are, and Zipf's law shares them."""
    random = np.random.default_rng(seed)

    def drawn(prefix, kinds):
        weights = 1 / np.arange(10, 10 + int(kinds * variety))
        return np.char.add(prefix, random.choice(len(weights), count, p=weights / weights.sum()).astype(str))

    born = np.datetime64("1935-01-01") + random.integers(25_000, size=count)
    columns = [drawn("g", 5000), drawn("s", 50_000), born.astype(str), drawn("p", 9000), drawn("t", 5000)]
    return pd.DataFrame(dict(zip(ID, [*columns, drawn("r", 100_000)], strict=True))).assign(person=range(count))


def recorded(people, seed, wrong=0.1, empty=0.03):
    """The people in a random order. Each part of an ID is mistyped, or left out, with those chances."""
    random = np.random.default_rng(seed)
    records = people.sample(frac=1, random_state=seed).reset_index(drop=True)
    for column in ID:
        chance = random.random(len(records))
        if column == "born":
            mistyped = (records.born.to_numpy("datetime64[D]") + random.integers(1, 300, len(records))).astype(str)
        else:
            mistyped = records[column] + f"x{seed}"
        records[column] = records[column].mask(chance < wrong, mistyped).mask(chance > 1 - empty, "")
    return records


def plaintext_matches(left, right, agree=3, columns=ID):
    """The documented rule, with dictionaries and no hash: the strength of each matched pair of row numbers."""
    agreeing = collections.defaultdict(set)
    for key in {tuple(columns), *itertools.combinations(columns, agree)}:
        complete = [table[list(key)][(table[list(key)] != "").all(axis=1)] for table in (left, right)]
        unique = [table.drop_duplicates(keep=False).reset_index() for table in complete]
        for pair in unique[0].merge(unique[1], on=list(key))[["index_x", "index_y"]].itertuples(index=False):
            agreeing[tuple(pair)].update(key)

    matches = {}
    taken = set(), set()
    for strength in range(len(columns), agree - 1, -1):
        pairs = [pair for pair, on in agreeing.items() if len(on) == strength]
        pairs = [(first, second) for first, second in pairs if first not in taken[0] and second not in taken[1]]
        rivals = [collections.Counter(pair[side] for pair in pairs) for side in (0, 1)]
        matches |= {pair: strength for pair in pairs if rivals[0][pair[0]] == rivals[1][pair[1]] == 1}
        for side in (0, 1):
            taken[side].update(rivals[side])
    return matches
