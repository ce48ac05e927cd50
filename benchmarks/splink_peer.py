"""Links two CSV files in the clear with Splink's Fellegi-Sunter model. Prints its figures as JSON.

Usage: splink_peer.py LEFT RIGHT

The column `person` is the ground truth. The model is trained without it, by expectation maximisation.
"""

import json
import sys

import pandas as pd
from splink import DuckDBAPI, Linker, SettingsCreator, block_on
from splink import comparison_library as compare

COLUMNS = ["given_name", "surname", "date_of_birth", "postcode", "suburb", "address_1"]
THRESHOLDS = [0.5, 0.9, 0.99]

settings = SettingsCreator(
    link_type="link_only",
    unique_id_column_name="person",
    blocking_rules_to_generate_predictions=[block_on(column) for column in COLUMNS],
    comparisons=[
        compare.NameComparison("given_name"),
        compare.NameComparison("surname"),
        compare.DateOfBirthComparison("date_of_birth", input_is_string=True, datetime_format="%Y%m%d"),
        compare.DamerauLevenshteinAtThresholds("postcode", [1, 2]).configure(term_frequency_adjustments=True),
        compare.JaroWinklerAtThresholds("suburb").configure(term_frequency_adjustments=True),
        compare.JaroWinklerAtThresholds("address_1"),
    ],
)
database = DuckDBAPI()
tables = [database.register(pd.read_csv(path, dtype=str)[["person", *COLUMNS]]) for path in sys.argv[1:]]
linker = Linker(tables, settings, log_level="ERROR")
linker.training.estimate_probability_two_random_records_match(
    [block_on("given_name", "surname", "date_of_birth"), block_on("postcode", "address_1")], recall=0.8
)
linker.training.estimate_u_using_random_sampling(max_pairs=2e6, seed=0)
for column in ("date_of_birth", "postcode"):
    linker.training.estimate_parameters_using_expectation_maximisation(block_on(column))
pairs = linker.inference.predict(threshold_match_probability=min(THRESHOLDS)).as_pandas_dataframe()

figures = {}
for threshold in THRESHOLDS:
    linked = pairs[pairs.match_probability >= threshold]
    figures[threshold] = [len(linked), int((linked.person_l == linked.person_r).sum())]
print(json.dumps(figures))
