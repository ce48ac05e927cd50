"""Runs jobs in a local consortium, and prints the cost of the last. Any release's Python can run this.

Its argument is JSON with each party's file and the jobs. A job without a model uses that of the job before it.
"""

import json
import sys
from pathlib import Path

from memory import peak_memory

from mpc_service.local import LocalConsortium


def main():
    case = json.loads(sys.argv[1])
    files = {party: Path(file) for party, file in case["files"].items()}
    result = None
    with LocalConsortium(files, "data") as consortium, peak_memory(consortium.processes, case["sampling"]) as peaks:
        for job in case["jobs"]:
            job = job if "model" in job else job | {"model": {"id": result.model.id}}
            *_, status = consortium.client.follow(consortium.client.submit(job).id)
            if status.error:
                raise SystemExit(status.error.message)
            result = consortium.client.result(status.id)
    quality = result.metrics and (result.metrics.auc or result.metrics.accuracy)
    print(json.dumps(result.cost.model_dump() | {"quality": quality, "memory": max(peaks.values())}))


if __name__ == "__main__":
    main()
