"""The sizes past which a job is refused. The row limit keeps every sum within the engine's range."""

PARTIES = 8
ROWS = 2_000_000
CELLS = 2**27  # Rows times encoded columns: a party keeps 8 bytes of each.
COLUMNS = 20_000
LEVELS = 300
PARAMETERS = 2_000_000
CATALOGUE_BYTES = 3 << 20  # All of a party's schemas travel in one message.
NEWTON_CLASSES = 20
NEWTON_PARAMETERS = 512
NEWTON_MULTINOMIAL_CELLS = 20_000_000  # Rows times columns times pairs of classes, which each iteration multiplies.
JOB_BYTES = 1 << 20
JOB_DEPTH = 16
JOB_VALUES = 200_000
STEPS = 1_000_000
PLAN_BYTES = 3 << 20  # A plan travels in one message.
REQUEST_SECONDS = 7 * 86_400  # How long a request stands, unless the front end or an owner says otherwise.
REASON_LETTERS = 500
