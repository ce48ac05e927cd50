"""Faults in how a node's workers share its port and its work."""

from planted import Fault

_POOL = "parties/workers/pool.py"
_TESTS = "protocols/test_workers.py"

FAULTS = [
    Fault(
        "workers: each opens the common operands again",
        _POOL,
        "itertools.islice(placed, 1)",
        "itertools.islice(placed, 0)",
        f"{_TESTS}::test_the_core_uses_its_least_number_and_costs_what_one_worker_does",
    ),
    Fault(
        "workers: all of a node's draw the same masks",
        "parties/workers/server.py",
        "        self._packer.session = session\n",
        "        self._packer.session = session\n"
        "        session.streams = [type(stream)(bytes(16)) for stream in session.streams]\n",
        f"{_TESTS}::test_no_two_workers_open_a_value_under_the_same_mask",
    ),
    Fault(
        "workers: the text of an unexpected error may leave the node",
        "parties/workers/server.py",
        "WorkerError(traceback.format_exc())",
        "ServiceError(traceback.format_exc())",
        f"{_TESTS}::test_a_workers_error_keeps_its_private_part_private_and_spoils_no_later_map",
    ),
    Fault(
        "workers: the answers of a map that was given up go to the next",
        _POOL,
        "functools.partial(self._answer, self._made)",
        "lambda **more: self._answer(self._answered + 1, **more)",
        f"{_TESTS}::test_a_workers_error_keeps_its_private_part_private_and_spoils_no_later_map",
    ),
    Fault(
        "workers: a port leads to the lines of other nodes",
        "parties/transport/switchboard.py",
        "{hashlib.sha256(listen.encode()).hexdigest()[:16]}-{line}",
        "{listen if line == PROBES else 0}-{line}",
        "protocols/test_switchboard.py::test_a_port_leads_to_no_line_of_another_node_on_the_same_machine",
    ),
]
