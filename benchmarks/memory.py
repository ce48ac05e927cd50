"""The memory of a local consortium's members."""

import contextlib
import threading

import psutil


def node_memory(pid):
    """What the node's processes would hold on a machine of their own: each page of theirs counted once."""
    files, own = {}, 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            for region in process.memory_maps():
                if region.path.startswith("/"):
                    files[region.path] = max(files.get(region.path, 0), region.rss)
                else:
                    own += region.pss
    return own + sum(files.values())


@contextlib.contextmanager
def peak_memory(consortium, seconds=1):
    """Bytes by member. Each sample takes a core for a good part of a second."""
    peaks, finished = dict.fromkeys(consortium.processes, 0), threading.Event()

    def sample():
        while not finished.wait(seconds):
            for name, process in consortium.processes.items():
                peaks[name] = max(peaks[name], node_memory(process.pid))

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield peaks
    finally:
        finished.set()
        sampler.join()
