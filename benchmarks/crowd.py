"""Jobs side by side on one card. Compiling takes most of their time, and needs only a core."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil


class Job(NamedTuple):
    """`work(place, share)` returns False if it found too little memory beside the others.

    Attributes:
        share: of the card's memory, roughly. With 1 the job runs when no other does.
    """

    work: Callable[..., bool]
    share: float


class Crowd:
    """Runs each job as soon as a thread and its share of the memory are free, in their order."""

    def __init__(self, jobs, late):
        self.waiting, self._late = list(jobs), late
        self._running = []
        self._changed, self._timing = threading.Condition(), threading.Lock()

    def run(self, places):
        """Work with a thread for each of `places`, and return whether every job was done."""
        with ThreadPoolExecutor(len(places)) as threads:
            try:
                list(threads.map(lambda place: self._serve(place, len(places) > 1), places))
            except BaseException:
                self._late = lambda: True
                raise
        return not self.waiting

    @contextmanager
    def alone(self, pid):
        """Suspend all the processes that this one has started, but `pid`."""
        with self._timing:
            others = [p for p in psutil.Process().children(recursive=True) if p.pid != pid]
            try:
                _tell(others, psutil.Process.suspend)
                yield
            finally:
                _tell(others, psutil.Process.resume)

    def _serve(self, place, crowded):
        while job := self._take():
            try:
                fitted = job.work(place, job.share if crowded else 1.0)
                if not fitted:
                    self.waiting.append(job._replace(share=1.0))
            finally:
                with self._changed:
                    self._running.remove(job)
                    self._changed.notify_all()

    def _take(self):
        with self._changed:
            while self.waiting and not self._late():
                free = 1 - sum(job.share for job in self._running)
                # Those that need the whole card go last, so that no thread idles before then.
                shared = [job for job in self.waiting if job.share < 1]
                for job in shared or self.waiting:
                    if job.share <= free:
                        self.waiting.remove(job)
                        self._running.append(job)
                        return job
                self._changed.wait()
        return None


def _tell(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
