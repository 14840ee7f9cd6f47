"""Reads Kaldi data folders, and refuses a faulty one by file and line."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from features import log_mel

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b]")


class CorpusError(Exception):
    pass


@dataclass(frozen=True)
class Utterance:
    name: str
    text: str
    features: np.ndarray  # (frames, bins)


@dataclass(frozen=True)
class Entry:
    value: str
    where: str  # file:line


def read_table(path: Path) -> dict[str, Entry]:
    """Lines of an id, white space, and a value."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise CorpusError(
            f"{path}: {error.strerror}. A data folder holds the files wav.scp and text."
        ) from error
    table: dict[str, Entry] = {}
    for number, raw in enumerate(lines, 1):
        where = f"{path}:{number}"
        try:
            line = raw.removeprefix(codecs.BOM_UTF8).decode()
        except UnicodeDecodeError as error:
            raise CorpusError(
                f"{where}: this line is not UTF-8. Save the file as UTF-8."
            ) from error
        if control := _CONTROL.search(line):
            raise CorpusError(
                f"{where}: this line holds the control character {control[0]!r}. Save the file as "
                "plain UTF-8 text."
            )
        if not line.strip():
            continue
        name, *value = line.split(maxsplit=1)
        if name in table:
            raise CorpusError(
                f"{where}: duplicate id {name}, first at {table[name].where}. Remove one of them."
            )
        table[name] = Entry("".join(value).strip(), where)
    if not table:
        raise CorpusError(f"{path} lists no utterance. Write one line for each.")
    return table


def _locate(entry: Entry, folder: Path) -> Path:
    if entry.value.endswith("|") or entry.value.startswith("|"):
        raise CorpusError(
            f"{entry.where}: {entry.value!r} is a piped command, which is never run. "
            "Write its output to an audio file, and list that."
        )
    if not entry.value:
        raise CorpusError(f"{entry.where}: the id has no path after it. Write `id path`.")
    for path in (Path(entry.value), folder / entry.value):
        if path.is_file():
            return path
    raise CorpusError(
        f"{entry.where}: there is no recording {entry.value}, from the current folder or from "
        f"{folder}. Correct the path."
    )


def _read_recording(entry: Entry, folder: Path) -> tuple[np.ndarray, int]:
    try:
        samples, rate = soundfile.read(_locate(entry, folder), dtype="float32")
    except (soundfile.SoundFileError, OSError, TypeError) as error:
        raise CorpusError(
            f"{entry.where}: {entry.value} cannot be read as audio ({error}). "
            "Convert it to WAV or FLAC."
        ) from error
    if samples.ndim > 1:
        raise CorpusError(
            f"{entry.where}: {entry.value} has {samples.shape[1]} channels. Convert it to mono."
        )
    if not np.isfinite(samples).all():
        raise CorpusError(f"{entry.where}: {entry.value} holds NaN or inf. Convert it again.")
    return samples, rate


def _require_same_ids(folder: Path, recordings: dict[str, Entry], texts: dict[str, Entry]) -> None:
    for table, other, lacking in ((recordings, texts, "text"), (texts, recordings, "wav.scp")):
        for name, entry in table.items():
            if name not in other:
                raise CorpusError(
                    f"{entry.where}: {name} is not in {folder / lacking}. Both files must list the "
                    "same ids; a segments file is not read."
                )


def read_folders(*folders: Path) -> tuple[list[list[Utterance]], int]:
    """Each folder's utterances, in the order of their ids, and the sample rate of them all."""
    corpora, first_rate, first_where = [], 0, ""
    for folder in folders:
        recordings, texts = read_table(folder / "wav.scp"), read_table(folder / "text")
        _require_same_ids(folder, recordings, texts)
        utterances = []
        for name, entry in recordings.items():
            samples, rate = _read_recording(entry, folder)
            if not first_rate:
                first_rate, first_where = rate, entry.where
            if rate != first_rate:
                raise CorpusError(
                    f"{entry.where}: the sample rate is {rate} Hz, but {first_rate} Hz at "
                    f"{first_where}. Resample all recordings to one rate."
                )
            features = log_mel(samples, rate)
            if not len(features):
                raise CorpusError(
                    f"{entry.where}: {entry.value} is shorter than one frame of 25 ms. Remove it."
                )
            utterances.append(Utterance(name, " ".join(texts[name].value.split()), features))
        corpora.append(sorted(utterances, key=lambda utterance: utterance.name))
    return corpora, first_rate
