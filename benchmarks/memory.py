"""The memory of a local consortium's members."""

import contextlib
import threading

import psutil


def node_memory(pid):
    """What the node's processes would hold on a machine of their own.

    Pages that a process shares are those of a file, or those that it was forked with. Both are counted once.
    """
    files, own, inherited = {}, 0, 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            shared = 0
            for region in process.memory_maps():
                if region.path.startswith("/"):
                    files[region.path] = max(files.get(region.path, 0), region.rss)
                else:
                    own += region.private_clean + region.private_dirty
                    shared += region.shared_clean + region.shared_dirty
            inherited = max(inherited, shared)
    return own + inherited + sum(files.values())


@contextlib.contextmanager
def peak_memory(processes, seconds=1):
    """Bytes for each of the named processes. Each sample takes a core for a good part of a second."""
    peaks, finished = dict.fromkeys(processes, 0), threading.Event()

    def sample():
        while not finished.wait(seconds):
            for name, process in processes.items():
                with contextlib.suppress(psutil.NoSuchProcess):
                    peaks[name] = max(peaks[name], node_memory(process.pid))

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield peaks
    finally:
        finished.set()
        sampler.join()
