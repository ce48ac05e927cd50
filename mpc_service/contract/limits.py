"""The sizes past which a file, a job or a request is refused. Each comment says what its limit bounds."""

# The pooled table.
PARTIES = 64  # The data owners in one job.
HOLDERS = 8  # The members that hold shares in one job. Each sends every masked value to each other one.
ROWS = 2_000_000  # The rows of a table, and of all parties in a job. It keeps every sum within the engine's range.
CELLS = 2**27  # Rows times columns, as read and as encoded. A party keeps 8 bytes for each encoded cell.
COLUMNS = 20_000  # The columns of a table, the inputs of a model, and the values in one row of an array.
LEVELS = 300  # The levels of a category, the edges of a number's bins, and the values in a rule or a list of codes.
ID_COLUMNS = 8  # The columns of an ID. Approximate matching has a match key for each of up to 70 sets of them.
DISTINCT_PARTIES = 16  # The parties of a job that counts each person once. It matches every two of their tables.
COUNT = 1_000_000  # The top of a Poisson label's range.

# A large job passes ROWS or CELLS. `validation.large_jobs` says which jobs may, and why none of their sums overflows.
LARGE_ROWS = 30_000_000  # The rows of such a job, and of a table that is read a column at a time.
LARGE_CELLS = 2**30  # Rows times columns in either. A party keeps its cells on the disk.

# An owner's files.
FILE_BYTES = 2 << 30  # A table's file, both compressed and uncompressed, and one column of a large file.
LARGE_FILE_BYTES = 16 << 30  # A file that is read a column at a time: Parquet, or delimited text without gzip.
WORKBOOK_BYTES = 256 << 20  # An uncompressed workbook, whose strings are all held in memory at once.
SHEET_CELLS = 100_000_000  # The rows times the columns that a sheet's values span. This is calamine's own limit.
CELL_CHARACTERS = 1 << 17  # The characters in one value. Python's csv module has the same limit.
ROW_CHARACTERS = 1 << 22  # The characters in one row of a text file.
IMAGE_BYTES = 64 << 20  # An image's file.
IMAGE_PIXELS = 50_000_000  # An image's width times its height.

# The text of a job.
JOB_BYTES = 1 << 20  # A job's YAML or JSON.
JOB_DEPTH = 16  # The nesting of its lists and mappings.
JOB_VALUES = 200_000  # Its keys and values, once YAML's aliases are expanded.
BODY_VALUES = 40_000  # Those written out in YAML that is sent to the front end, whose processor analysts share.
LIST_ITEMS = COLUMNS  # The items of one list in YAML. The longest that a job can have is one of columns.
EXAMPLES = 200  # The examples that it gives of one class, or to a language model.
RULES = 100  # The rules that select its rows.
INTERACTIONS = 200  # The pairs of columns whose products are inputs.
STATISTICS = 100  # The statistics that it asks for.
STATISTIC_CELLS = 20_000  # The sums from which all those statistics are computed.
FORMULA_CHARACTERS = 4000  # The characters in one formula or expression.
CONTRASTS = 50  # The contrasts of one model.
IMPUTATIONS = 100  # The completed tables of a multiple imputation.
FOLDS = 20  # The folds of a cross-validation.
ANALYSES = 50  # The analyses that a study is submitted with.
STUDY_BYTES = 4 << 20  # A study's JSON times its analyses, since the plan of each may carry all of it.

# Training.
PARAMETERS = 2_000_000  # The parameters of a model.
STEPS = 1_000_000  # The steps of training on secret shares.
FEDERATED_STEPS = 20_000  # The steps of federated training. The privacy accountant's work grows with them.
NEWTON_CLASSES = 20  # The classes of a regression that is fitted by Newton's method.
NEWTON_PARAMETERS = 512  # Its coefficients, intercepts included.
NEWTON_PAIR_CELLS = 2**23  # Its rows times pairs of classes, each of which has a weight in the Hessian.
NEWTON_MULTINOMIAL_CELLS = 2**28  # Those times its columns, for each of which a pass sends 8 bytes or more.
NEWTON_PASSES = 40  # The passes after which a fit gives up, unless its job sets another number.
CURVE_STEPS = 1000  # The steps of a survival curve whose label has a step.
CURVE_CELLS = 2**16  # The event times of exact survival curves, times their groups.
STRATA = 4096  # The strata of a Cox regression.
INDICATOR_CELLS = 2**29  # Rows times the bins of all features, for trees. A party keeps 8 bytes for each.
LEAF_CELLS = 2**26  # Rows times the leaves of one tree.

# Neural networks. The limits on fan-in and fan-out keep the sums of federated training exact.
LAYERS = 100  # The layers of a network.
LAYER_VALUES = 1 << 17  # One row's activations in one layer.
NETWORK_VALUES = 1 << 22  # One row's values in all layers and their sliding windows.
FAN_IN = 1 << 15  # The inputs to one unit.
FAN_OUT = 1 << 14  # The weights that one activation is multiplied by.
GRAPH_BYTES = 16 << 20  # An imported ONNX file.
GRAPH_NODES = 1000  # The nodes of its graph.

# Language models.
WINDOW_TOKENS = 8192  # The tokens in one window of a text.
WINDOWS = 64  # The windows that are read of one row in a step.
CHAT_MESSAGES = 200  # The messages of one chat.
CANARIES = 2000  # The canaries that an owner draws for one job.

# Contributions.
CONTRIBUTED_COLUMNS = 500  # The columns that contributors are asked for.
UPLOAD_CELLS = 1 << 17  # Rows times columns in one upload.
UPLOAD_BYTES = 12 << 20  # An upload's body. It has room for UPLOAD_CELLS shares for each of HOLDERS, in base64.
INVITATIONS = 10_000  # The invitations that one request makes.

# A node.
JOBS_AT_ONCE = 64  # The most that its `--jobs` may be.
DEFAULT_JOBS = 2  # One place is kept for short jobs, so this lets a count run beside one training.

# Scoring endpoints.
ENDPOINTS = 16  # Those that a node has open at once. Each has a process at every node that answers.
CALLERS = 100  # The callers of one.
QUERIES = 10_000_000  # The rows that one may score. Each query is an entry in every holder's log.
QUERY_ROWS = 256  # The rows of one query on shares.
QUERY_CELLS = 1 << 17  # Those times the values that scoring holds for a row, unless there is only one.
QUERY_BYTES = 10 << 20  # A query's body. It has room for QUERY_CELLS shares for each of HOLDERS.
PART_BYTES = 7 << 19  # One holder's part of it, which travels in one gRPC message.
WAITING_QUERIES = 64  # The queries that wait for their turn at one endpoint.
LOOKUP_CELLS = 2**25  # The entries of the index of linked people, times their inputs.
REASON_TERMS = 100  # The terms of a model that gives reasons. Each is scored apart, and compared with every other.
ENCRYPTED_INPUTS = 8192  # A row's vector under homomorphic encryption has fewer values, since this is the degree.
ENCRYPTED_WEIGHTS = 1 << 16  # Those values times the scores.
ENCRYPTED_ROWS = 16  # The rows of one such query.

# Messages between members.
CATALOGUE_BYTES = 3 << 20  # All of a party's schemas, which travel in one gRPC message.
HOLDINGS_BYTES = 1 << 19  # The descriptions of a party's models, which travel in that same message.
PLAN_BYTES = 3 << 20  # A plan's JSON, which also travels in one message.
CHUNK_BYTES = 1 << 20  # One chunk of a streamed outcome or model.
REQUEST_SECONDS = 7 * 86_400  # How long a request stands, unless the front end or an owner says otherwise.
REASON_CHARACTERS = 500  # The characters in the reason for a rejection.
