"""`fit` and `fit_many`: runs take turns on one device until all have ended."""

import gc
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from klink_fast.errors import InputError, UnavailableError
from klink_fast.ops.backends import give_up_triton
from klink_fast.training import processes
from klink_fast.training.cases import Feed
from klink_fast.training.checkpoint import Folder
from klink_fast.training.devices import choose_device, deterministic_algorithms, is_out_of_memory
from klink_fast.training.display import Display
from klink_fast.training.lane import Lane
from klink_fast.training.run import DivergedError, Options, Result, Run
from klink_fast.training.trainer import Trainer

_RUNS_ON_A_GPU = 16


def fit(run: Run, options: Options | None = None) -> Result:
    """Train one model. The caller's random state is left as it was."""
    return fit_many([run], options)[0]


def fit_many(runs: Iterable[Run], options: Options | None = None) -> list[Result]:
    """Train several models, on a GPU at once. Each gets the weights that it would get alone.

    Raises:
        DivergedError: if a loss stopped being finite, after the other runs have ended.
    """
    runs, options = list(runs), options or Options()
    device = choose_device(options.device)
    processes.join()
    with ExitStack() as stack:
        if device.type == "cuda":
            # NCCL sends Python objects through the current device.
            stack.enter_context(torch.cuda.device(device))
        folders = _folders(runs, options)
        stack.enter_context(torch.enable_grad())
        # The caller's autocast would go on using its first copy of each weight.
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if options.deterministic:
            stack.enter_context(deterministic_algorithms())
        shown = options.progress if processes.is_main_process() else False
        display = stack.enter_context(Display(runs, shown))
        outcomes = _Schedule(runs, folders, replace(options, device=device), display).carry_out()
    results = [outcome if isinstance(outcome, Result) else None for outcome in outcomes]
    for outcome in outcomes:
        if isinstance(outcome, DivergedError):
            outcome.results = results
            raise outcome
    return [result for result in results if result]


def _folders(runs: list[Run], options: Options) -> list[Folder | None]:
    """The runs' folders. One that will be refused is refused now, not hours into a sweep."""
    folders = [
        None if run.folder is None else Folder(Path(run.folder).expanduser(), run.identity())
        for run in runs
    ]
    seen = set()
    for folder in filter(None, folders):
        if folder.path.resolve() in seen:
            raise InputError(f"Two runs have the folder {folder.path}; give each its own.")
        seen.add(folder.path.resolve())
        with _holding(folder, options):
            pass
    return folders


@contextmanager
def _holding(folder: Folder, options: Options) -> Iterator[None]:
    try:
        processes.on_main(partial(folder.claim, options.resume, options.overwrite))
        yield
    finally:
        folder.release()


class _Schedule:
    """Carries out runs in waves of as many as fit."""

    def __init__(
        self, runs: list[Run], folders: list[Folder | None], options: Options, display: Display
    ) -> None:
        self._runs, self._folders, self._display = runs, folders, display
        self._options = [options] * len(runs)
        self._device = device = torch.device(options.device)
        self._at_once = options.at_once or (_RUNS_ON_A_GPU if device.type == "cuda" else 1)
        self._alone = processes.place()[1] == 1
        # Collectives on one communicator must keep their order, so such runs share a stream.
        self._stream = (
            torch.cuda.Stream(device) if device.type == "cuda" and not self._alone else None
        )
        self._stream_data = options.stream_data
        self._outcomes: dict[int, Result | DivergedError] = {}

    def carry_out(self) -> list[Result | DivergedError]:
        numbers = range(len(self._runs))
        while wave := [n for n in numbers if n not in self._outcomes][: self._at_once]:
            try:
                self._wave(wave)
                continue
            except RuntimeError as error:
                # Processes cannot start again one by one.
                if self._alone and give_up_triton(self._device, error):
                    continue
                if not is_out_of_memory(error):
                    raise
                # On the CPU, a trial that nearly fits would get the process killed.
                can_try = self._alone and isinstance(error, torch.OutOfMemoryError)
            # Past the handler, whose traceback holds the tensors.
            gc.collect()
            if len(wave) == 1 or not self._alone:
                raise UnavailableError(self._advice(self._runs[wave[0]], can_try))
            self._at_once = len(wave) // 2
        return [self._outcomes[number] for number in numbers]

    def _wave(self, wave: list[int]) -> None:
        feed = cache(partial(Feed, device=self._device, streamed=self._stream_data))
        trainers: dict[int, Trainer] = {}
        ended = []
        with ExitStack() as stack:
            for number in wave:
                run, folder, options = (
                    self._runs[number],
                    self._folders[number],
                    self._options[number],
                )
                if folder:
                    stack.enter_context(_holding(folder, options))
                feeds = {name: feed(cases) for name, cases in run.parts().items()}
                lane = stack.enter_context(closing(Lane(self._device, self._stream)))
                trainer = trainers[number] = Trainer(run, options, feeds, lane, folder)
                self._display.start(number, trainer.progress.step / trainer.steps)
            if self._alone and any(self._folders[number] for number in wave):
                stack.enter_context(_saving_on_interrupt(list(trainers.values())))
            queue = deque((number, trainer.turns()) for number, trainer in trainers.items())
            try:
                while queue:
                    number, turns = queue.popleft()
                    if self._turn(number, trainers[number], turns):
                        queue.append((number, turns))
                    elif number not in self._outcomes:
                        ended.append(number)
            finally:
                # Should the wave be tried again, its runs go on from their own checkpoints.
                for number, trainer in trainers.items():
                    if trainer.owns_folder:
                        self._options[number] = replace(options, resume=True, overwrite=False)
        self._outcomes |= {number: trainers[number].result() for number in ended}

    def _turn(self, number: int, trainer: Trainer, turns: Iterator[None]) -> bool:
        """Give a run its turn, and say whether it needs another."""
        going = False
        try:
            with trainer.lane:
                going = next(turns, False) is None
        except DivergedError as error:
            self._outcomes[number] = error.with_traceback(None)
        progress = trainer.progress
        share = progress.step / trainer.steps if going or trainer.stopping else 1
        self._display.update(number, share, progress.history)
        return going

    def _advice(self, run: Run, can_try: bool) -> str:
        """What to do about a run that is out of memory."""
        size = min(run.recipe.batch_size, len(run.train))
        start = f"{self._device} ran out of memory with batches of {size} cases."
        if not can_try:
            return f"{start} Try batch_size={max(size // 4, 1)}."
        while (size := size // 2) >= 2:
            if self._fits(replace(run, recipe=replace(run.recipe, batch_size=size))):
                return f"{start} batch_size={size} fits."
            gc.collect()
        return f"{start} Not even two fit: use shorter cases, fewer sensors or a smaller model."

    def _fits(self, run: Run) -> bool:
        """Whether the first steps of `run` fit in memory."""
        try:
            with closing(Lane(self._device)) as lane:
                feeds = {
                    name: Feed(cases, self._device, self._stream_data)
                    for name, cases in run.parts().items()
                }
                turns = Trainer(run, self._options[0], feeds, lane, None).turns()
                for _ in range(2):
                    with lane:
                        next(turns)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True


@contextmanager
def _saving_on_interrupt(trainers: list[Trainer]) -> Iterator[None]:
    """Let a first Ctrl-C wait until the runs have finished their steps and saved."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for trainer in trainers:
            trainer.stopping = True

    signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if trainers[0].stopping:
        raise KeyboardInterrupt
