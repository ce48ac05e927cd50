"""Measures the front end: an idle consortium, the cost of a poll, many clients, and memory over many jobs in a row.

It ends with status 1 if a request fails, a job is lost, memory grows, or a processor time misses its target.
docs/benchmark.md has the method.
"""

import argparse
import asyncio
import contextlib
import functools
import resource
import ssl
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import httpx
import numpy as np
import psutil
from memory import node_memory

from mpc_service.cli.demo import JOB, write_clinics
from mpc_service.common.home import Home
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.database import open_database
from mpc_service.frontend.tokens import issue_token
from mpc_service.local import LocalConsortium

QUICK = {
    "data": {
        "holdout": 0,
        "features": {"mean_area": {"type": "number"}},
        "label": {"column": "mean_radius", "type": "number"},
    },
    "model": {"kind": "linear"},
}
ENDLESS = Job.model_validate(
    JOB.model_dump() | {"model": {"kind": "mlp"}, "training": {"epochs": 1000, "batch_size": 1}}
)
LONG = QUICK | {"model": {"kind": "mlp"}, "training": {"epochs": 10, "batch_size": 1}}  # It waits for the endless job.
PAUSE_SECONDS = 1
FLAT_BYTES = 10e6
IDLE_SHARE = 0.02  # Of one core.
POLL_RATIO = 2
JOBS_OF_ONE_NAME = 10


class Load:
    def __init__(self, url):
        self.url, self.seconds, self.statuses, self.lost = url, defaultdict(list), Counter(), 0
        self._trusted = ssl.create_default_context()

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.AsyncClient(base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=self._trusted)

    async def call(self, kind, request):
        started = time.perf_counter()
        answer = await request
        self.seconds[kind].append(time.perf_counter() - started)
        self.statuses[answer.status_code] += 1
        return answer.json()

    async def analyst(self, token, jobs, delay):
        """Submits jobs, and polls each until every node has approved it. Then all must be listed as queued."""
        await asyncio.sleep(delay)
        async with self.client(token) as http:
            accepted = []
            for _ in range(jobs):
                job = await self.call("submit", http.post("/v1/jobs", json=LONG))
                accepted.append(job.get("id"))
                while job.get("state") == "awaiting_approval":
                    await asyncio.sleep(PAUSE_SECONDS)
                    job = await self.call("poll", http.get(f"/v1/jobs/{job['id']}"))
            page = await self.call("list", http.get("/v1/jobs", params={"limit": 200}))
            queued = {job["id"] for job in page.get("items", []) if job["state"] == "queued"}
            self.lost += sum(job_id not in queued for job_id in accepted)
            return queued

    async def poller(self, token, job_id, delay, polls):
        """Polls one job, each time over a new connection. Through httpx, a client would cost more than its answer."""
        address = httpx.URL(self.url)
        headers = f"Host: {address.host}\r\nAuthorization: Bearer {token}\r\nConnection: close\r\n"
        await asyncio.sleep(delay)
        for _ in range(polls):
            started = time.perf_counter()
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(f"GET /v1/jobs/{job_id} HTTP/1.1\r\n{headers}\r\n".encode())
            answer = await reader.read()
            writer.close()
            self.seconds["poll"].append(time.perf_counter() - started)
            self.statuses[int(answer.split()[1])] += 1
            await asyncio.sleep(PAUSE_SECONDS)

    async def health(self):
        async with self.client("none") as http:
            while True:
                await self.call("/healthz", http.get("/healthz"))
                await asyncio.sleep(0.05)

    async def run(self, client, tokens, jobs):
        """Runs the clients, which start in the course of one pause, and returns what each returns."""
        health = asyncio.create_task(self.health())
        delays = np.linspace(0, PAUSE_SECONDS, len(tokens))
        returned = await asyncio.gather(*map(client, tokens, jobs, delays))
        if health.done():
            health.result()
        health.cancel()
        return returned

    def show(self):
        for kind, times in self.seconds.items():
            median, tail = np.percentile(times, [50, 99]) * 1e3
            print(f"{kind:9} {len(times):6,} requests, median {median:5.0f} ms, 99th percentile {tail:5.0f} ms")


def processor_seconds(pid):
    """What a member and all its descendants have used."""
    member = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:4]) for process in [member, *member.children(recursive=True)])


def shares_of_a_core(processes, seconds):
    before = {name: processor_seconds(process.pid) for name, process in processes.items()}
    time.sleep(seconds)
    return {name: (processor_seconds(process.pid) - before[name]) / seconds for name, process in processes.items()}


def issue_tokens(consortium, names):
    with open_database(Home(consortium.home / "frontend")).begin() as session:
        return [issue_token(session, name, days=1) for name in names]


@contextlib.contextmanager
def training(consortium):
    """A long job's status once it trains. Every job that has not ended is cancelled afterwards."""
    client = consortium.client
    statuses = client.follow(client.submit(ENDLESS).id)
    yield next(status for status in statuses if status.progress and status.progress.stage == "training")
    for status in list(client.jobs()):
        if not status.finished:
            client.cancel(status.id)


def queue_up(consortium, count):
    """Queues jobs under several names, and returns the name and the ID of each."""
    names = [f"poller{number // JOBS_OF_ONE_NAME}" for number in range(count)]
    ids = []
    with httpx.Client(base_url=consortium.url, timeout=120, trust_env=False) as http:
        for token in issue_tokens(consortium, names):
            answer = http.post("/v1/jobs", json=LONG, headers={"Authorization": f"Bearer {token}"})
            ids.append(answer.raise_for_status().json()["id"])
    for job_id in ids:
        next(status for status in consortium.client.follow(job_id) if status.state == "queued")
    return list(zip(names, ids, strict=True))


def idle(consortium, options):
    """Measured after a job, and once the nodes have measured their links."""
    *_, status = consortium.client.follow(consortium.client.submit(Job.model_validate(QUICK)).id)
    time.sleep(10)
    shares = shares_of_a_core(consortium.processes, options.seconds)
    each = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
    print(f"Idle, the consortium uses {sum(shares.values()):.2%} of a core: {each}.")
    return status.state == "succeeded" and sum(shares.values()) < IDLE_SHARE


def poll(consortium, options):
    """The front end's processor time for each request, less what it spends on the nodes in as much time."""
    front_end = consortium.processes["frontend"]
    with training(consortium) as running:
        _, last = queue_up(consortium, options.queued)[-1]
        paths = {"/healthz": "/healthz", "running job": f"/v1/jobs/{running.id}", "queued job": f"/v1/jobs/{last}"}
        (background,) = shares_of_a_core({"frontend": front_end}, 10).values()
        used = Counter()
        headers = {"Authorization": f"Bearer {consortium.token}"}
        with httpx.Client(base_url=consortium.url, headers=headers, timeout=120, trust_env=False) as http:
            for kind in [*paths] * 5:
                before, started = processor_seconds(front_end.pid), time.monotonic()
                for _ in range(options.requests // 5):
                    http.get(paths[kind]).raise_for_status()
                used[kind] += processor_seconds(front_end.pid) - before - background * (time.monotonic() - started)
    print(f"With {options.queued:,} jobs queued, the front end uses {background:.1%} of a core, and for each request:")
    for kind, seconds in used.items():
        print(f"{kind:12} {seconds / options.requests * 1e3:5.2f} ms, {seconds / used['/healthz']:.2f} times /healthz")
    return max(used.values()) <= POLL_RATIO * used["/healthz"]


def clients(consortium, options):
    """Each client has its own token, and polls one of the queued jobs."""
    with training(consortium) as before:
        queued = queue_up(consortium, options.queued)
        names, ids = zip(*(queued[number % len(queued)] for number in range(options.pollers)), strict=True)
        tokens = issue_tokens(consortium, names)
        load, started = Load(consortium.url), time.monotonic()
        asyncio.run(load.run(functools.partial(load.poller, polls=options.polls), tokens, ids))
        seconds, after = time.monotonic() - started, consortium.client.status(before.id)
    print(f"{options.pollers:,} clients polled for {seconds:.0f} s. Answers: {dict(load.statuses)}.")
    return is_undisturbed(load, before, after)


def submissions(consortium, options):
    tokens = issue_tokens(consortium, [f"analyst{number}" for number in range(options.clients)])
    with training(consortium) as before:
        load, started = Load(consortium.url), time.monotonic()
        queued = set().union(*asyncio.run(load.run(load.analyst, tokens, [options.jobs // len(tokens)] * len(tokens))))
        seconds, after = time.monotonic() - started, consortium.client.status(before.id)
    print(f"{len(queued):,} jobs queued and {load.lost} lost, in {seconds:.0f} s. Answers: {dict(load.statuses)}.")
    return is_undisturbed(load, before, after)


def is_undisturbed(load, before, after):
    """Prints how the requests and the training job fared under a load."""
    steps = after.progress.done - before.progress.done
    print(f"The training job is {after.state}, and made {steps:,} steps meanwhile.")
    load.show()
    return not load.lost and max(load.statuses) < 300 and not after.interruptions


def in_a_row(consortium, options):
    """Memory is taken between jobs, from the end of the first tenth."""
    count = options.in_a_row
    client, samples, started = consortium.client, defaultdict(list), time.monotonic()
    for number in range(1, count + 1):
        *_, status = client.follow(client.submit(Job.model_validate(QUICK)).id)
        if status.error:
            sys.exit(status.error.message)
        if number % (count // 10) == 0:
            time.sleep(1)
            for name, process in consortium.processes.items():
                samples[name].append(node_memory(process.pid))
    print(f"{count} jobs in a row took {time.monotonic() - started:.0f} s. MB after each tenth of them:")
    for name, sizes in samples.items():
        print(f"{name:9}", *(f"{size / 1e6:5.0f}" for size in sizes))
    return all(sizes[-1] - sizes[0] < FLAT_BYTES for sizes in samples.values())


CASES = {"idle": idle, "poll": poll, "clients": clients, "submissions": submissions, "in-a-row": in_a_row}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=int, default=30, help="for which the idle consortium is watched")
    parser.add_argument("--queued", type=int, default=200, help="jobs in the queue, for poll and clients")
    parser.add_argument("--requests", type=int, default=3000, help="of each kind, for poll")
    parser.add_argument("--pollers", type=int, default=1000, help="the clients of the case clients")
    parser.add_argument("--polls", type=int, default=15, help="by each of those")
    parser.add_argument("--clients", type=int, default=200, help="the clients of the case submissions")
    parser.add_argument("--jobs", type=int, default=2000, help="that those submit in all")
    parser.add_argument("--in-a-row", type=int, default=200)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each client has a connection.
    with tempfile.TemporaryDirectory() as folder:
        files = dict(list(write_clinics(Path(folder)).items())[:2])
        with LocalConsortium(files, "data", options=["--rate=100000"]) as consortium:
            passed = [CASES[case](consortium, options) for case in options.cases]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
