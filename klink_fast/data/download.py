"""Fetching a set of the UEA archive, once."""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from klink_fast.data.files import archived_files, reading
from klink_fast.data.limits import check_size
from klink_fast.errors import InputError, UnavailableError
from klink_fast.paths import cache_folder

_ARCHIVE = "https://timeseriesclassification.com/aeon-toolkit"
UEA_SETS = """
    ArticularyWordRecognition AtrialFibrillation BasicMotions CharacterTrajectories Cricket
    DuckDuckGeese EigenWorms Epilepsy ERing EthanolConcentration FaceDetection FingerMovements
    HandMovementDirection Handwriting Heartbeat InsectWingbeat JapaneseVowels Libras LSST
    MotorImagery NATOPS PEMS-SF PenDigits PhonemeSpectra RacketSports SelfRegulationSCP1
    SelfRegulationSCP2 SpokenArabicDigits StandWalkJump UWaveGestureLibrary
""".split()  # noqa: SIM905


def fetch(name: str) -> Path:
    """The cache's folder with the set's two .ts files, which is complete if it exists."""
    from filelock import FileLock

    folder = cache_folder("data") / name
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _extract(_download(name, scratch), name, Path(scratch, name)).rename(folder)
    return folder


def _download(name: str, scratch: str) -> Path:
    import pooch

    def check_length(response: Any, **_: Any) -> None:
        size = int(response.headers.get("Content-Length", 0))
        check_size(size, size, f"{name} is not downloaded. As an archive")

    url = f"{(os.environ.get('KLINK_FAST_UEA_URL') or _ARCHIVE).rstrip('/')}/{name}.zip"
    downloader = pooch.HTTPDownloader(timeout=30, hooks={"response": check_length})
    try:
        return Path(pooch.retrieve(url, None, f"{name}.zip", scratch, downloader=downloader))
    except OSError as error:
        raise UnavailableError(
            f"{name} could not be downloaded from {url} ({error}). Put {name}_TRAIN.ts and "
            f"{name}_TEST.ts in a folder, and give it as folder=... or in KLINK_FAST_DATA."
        ) from error


def _extract(path: Path, name: str, folder: Path) -> Path:
    """The names that are written are ours, so no entry can point outside `folder`."""
    folder.mkdir()
    with reading(f"The download of {name}"), zipfile.ZipFile(path) as archive:
        files = {Path(f.filename).name: f for f in archived_files(archive, path.stat().st_size)}
        for wanted in (f"{name}_TRAIN.ts", f"{name}_TEST.ts"):
            if wanted not in files:
                raise InputError(f"It holds no {wanted}.")
            with archive.open(files[wanted]) as source, (folder / wanted).open("wb") as target:
                shutil.copyfileobj(source, target)
    return folder
