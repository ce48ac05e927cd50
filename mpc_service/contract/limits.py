"""The sizes past which a job is refused. The row limit keeps every sum within the engine's range."""

PARTIES = 8
ROWS = 2_000_000
CELLS = 2**27  # Rows times encoded columns: a party keeps 8 bytes of each.
COLUMNS = 20_000
LEVELS = 300
FILE_BYTES = 2 << 30  # Packed or unpacked.
WORKBOOK_BYTES = 256 << 20  # Unpacked. Its texts are all held at once.
CELL_LETTERS = 1 << 17  # As in Python's csv module.
ROW_LETTERS = 1 << 22
RULES = 100
INTERACTIONS = 200
STATISTICS = 100
STATISTIC_CELLS = 20_000  # The sums that a job's statistics follow from.
CONTRIBUTED_COLUMNS = 500
UPLOAD_CELLS = 1 << 17
UPLOAD_BYTES = 12 << 20  # That many cells for each of the most parties, in base 64.
INVITATIONS = 10_000  # In one request.
PARAMETERS = 2_000_000
CATALOGUE_BYTES = 3 << 20  # All of a party's schemas travel in one message.
NEWTON_CLASSES = 20
NEWTON_PARAMETERS = 512
NEWTON_MULTINOMIAL_CELLS = 20_000_000  # Rows times columns times pairs of classes, which each iteration multiplies.
COUNT = 1_000_000  # The top of a Poisson label's range.
JOB_BYTES = 1 << 20
JOB_DEPTH = 16
JOB_VALUES = 200_000
STEPS = 1_000_000
FEDERATED_STEPS = 20_000  # The accountant's work grows with them.
PLAN_BYTES = 3 << 20  # A plan travels in one message.
REQUEST_SECONDS = 7 * 86_400  # How long a request stands, unless the front end or an owner says otherwise.
REASON_LETTERS = 500

TIMES = 1000  # Steps of a survival time.
RISK_SETS = 4096  # Strata times steps.
INDICATOR_CELLS = 2**28  # Rows times risk sets, or times the bins of all features: a party keeps 8 bytes of each.
LEAF_CELLS = 2**26  # Rows times the leaves of one tree.
LAYERS = 100
LAYER_VALUES = 1 << 17  # For one row.
NETWORK_VALUES = 1 << 22
# These keep the sums of federated training exact.
FAN_IN = 1 << 15
FAN_OUT = 1 << 14
GRAPH_BYTES = 16 << 20
GRAPH_NODES = 1000
CHUNK_BYTES = 1 << 20
HOLDINGS_BYTES = 1 << 19  # A party's models are described in the message that has its schemas.
