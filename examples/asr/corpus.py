"""Reads Kaldi data folders and recordings, and refuses a faulty one by file and line."""

import codecs
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from features import log_mel

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b]")
# How libsndfile logs a WAV or AIFF file that has less audio than its header declares.
_CUT_SHORT = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_UNKNOWN_SIZE = 0x7F00_0000  # A program that writes to a pipe declares at least this many bytes.
_OVERSHOOT_SECONDS = 0.5  # Kaldi lets a segment end this long after its recording.


class CorpusError(Exception):
    pass


@dataclass(frozen=True)
class Utterance:
    name: str
    text: str
    features: np.ndarray  # (frames, bins)
    recording: str = ""  # the id of the recording that it is cut from
    start: float = 0  # its time there, in seconds


@dataclass(frozen=True)
class Entry:
    value: str
    where: str  # file:line


@dataclass(frozen=True)
class Segment:
    name: str
    where: str
    start: float = 0  # in seconds
    end: float | None = None  # None for the end of the recording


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
    found = [path for path in (Path(entry.value), folder / entry.value) if os.path.isfile(path)]
    if len(found) == 2 and not found[0].samefile(found[1]):
        raise CorpusError(
            f"{entry.where}: {entry.value} could be {found[0].resolve()}, from the current folder, "
            f"or {found[1].resolve()}. Run from another folder, or write absolute paths."
        )
    if found:
        return found[0]
    raise CorpusError(
        f"{entry.where}: there is no recording {entry.value}, from the current folder or from "
        f"{folder}. Correct the path."
    )


def _read_recording(entry: Entry, path: Path) -> tuple[np.ndarray, int]:
    try:
        with soundfile.SoundFile(path) as file:
            samples, rate, log = file.read(file.frames, "float32"), file.samplerate, file.extra_info
    except (soundfile.SoundFileError, OSError, TypeError) as error:
        raise CorpusError(
            f"{entry.where}: {entry.value} cannot be read as audio ({error}). "
            "Convert it to WAV or FLAC."
        ) from error
    if (sizes := _CUT_SHORT.search(log)) and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
        raise CorpusError(
            f"{entry.where}: {entry.value} is cut short, with {sizes[2]} of its {sizes[1]} bytes "
            "of audio. Copy it again."
        )
    if samples.ndim > 1:
        raise CorpusError(
            f"{entry.where}: {entry.value} has {samples.shape[1]} channels. Convert it to mono."
        )
    if not np.isfinite(samples).all():
        raise CorpusError(f"{entry.where}: {entry.value} holds NaN or inf. Convert it again.")
    return samples, rate


def _parse_segment(name: str, entry: Entry) -> tuple[str, Segment]:
    try:
        recording, *times = entry.value.split()
        start, end = map(float, times)
    except ValueError:
        raise CorpusError(
            f"{entry.where}: {entry.value!r} is no segment. Write `id recording start end`, with "
            "times in seconds, such as 1.25."
        ) from None
    if not (0 <= start < end < math.inf or (end == -1 and 0 <= start < math.inf)):
        raise CorpusError(
            f"{entry.where}: the segment runs from {start} to {end} s. It must start at 0 or "
            "later, and end after that, or at -1 for the end of the recording."
        )
    return recording, Segment(name, entry.where, start, None if end == -1 else end)


def _segments_by_recording(
    folder: Path, recordings: dict[str, Entry], texts: dict[str, Entry] | None
) -> dict[str, list[Segment]]:
    """Without a segments file, each recording is one utterance."""
    is_segmented = os.path.lexists(folder / "segments")
    listed = read_table(folder / "segments") if is_segmented else recordings
    listed_in = "segments" if is_segmented else "wav.scp"
    pairs = ((listed, texts, "text"), (texts, listed, listed_in)) if texts else ()
    for table, other, lacking in pairs:
        for name, entry in table.items():
            if name not in other:
                raise CorpusError(
                    f"{entry.where}: {name} is not in {folder / lacking}. Both files must list the "
                    "same ids."
                )
    segments: dict[str, list[Segment]] = {}
    for name, entry in listed.items():
        whole = name, Segment(name, entry.where)
        recording, segment = _parse_segment(name, entry) if is_segmented else whole
        if recording not in recordings:
            raise CorpusError(
                f"{entry.where}: the recording {recording} is not in {folder / 'wav.scp'}. List it "
                "there, or remove the segment."
            )
        segments.setdefault(recording, []).append(segment)
    return segments


def _features(segment: Segment, samples: np.ndarray, rate: int) -> np.ndarray:
    duration = len(samples) / rate
    end = duration if segment.end is None else segment.end
    if segment.start > duration or end > duration + _OVERSHOOT_SECONDS:
        raise CorpusError(
            f"{segment.where}: {segment.name} lies past the end of its recording, which lasts "
            f"{duration:.2f} s. Give its times in seconds."
        )
    features = log_mel(samples[round(segment.start * rate) : round(end * rate)], rate)
    if not len(features):
        raise CorpusError(
            f"{segment.where}: {segment.name} is shorter than one frame of 25 ms. Remove it."
        )
    return features


@dataclass(frozen=True)
class Recording:
    """A recording that is listed, and not yet read."""

    name: str
    entry: Entry
    path: Path
    segments: list[Segment]
    texts: dict[str, Entry] | None  # by utterance


def list_folder(folder: Path, needs_text: bool = True) -> list[Recording]:
    listed = read_table(folder / "wav.scp")
    texts = read_table(folder / "text") if needs_text or os.path.lexists(folder / "text") else None
    return [
        Recording(name, listed[name], _locate(listed[name], folder), segments, texts)
        for name, segments in _segments_by_recording(folder, listed, texts).items()
    ]


def list_file(path: Path) -> Recording:
    """A recording outside any data folder. Its id is its file's name, without spaces."""
    if not path.is_file():
        raise CorpusError(f"There is no recording or data folder {path}. Correct the path.")
    name = "_".join(path.stem.split())
    return Recording(name, Entry(path.name, str(path)), path, [Segment(name, str(path))], None)


class Reader:
    """Reads recordings at one sample rate: that of the first, unless it is given."""

    def __init__(self, rate: int = 0, source: str = "") -> None:
        self.rate, self._source = rate, source

    def read(self, recordings: Iterable[Recording]) -> list[Utterance]:
        """Their utterances, in the order of their ids."""
        utterances = (each for recording in recordings for each in self._utterances(recording))
        return sorted(utterances, key=lambda utterance: utterance.name)

    def _utterances(self, recording: Recording) -> Iterator[Utterance]:
        # A recording is decoded once, for all of its segments.
        samples, rate = _read_recording(recording.entry, recording.path)
        if not self.rate:
            self.rate, self._source = rate, f"at {recording.entry.where}"
        if rate != self.rate:
            raise CorpusError(
                f"{recording.entry.where}: the sample rate is {rate} Hz, but {self.rate} Hz "
                f"{self._source}. Resample all recordings to one rate."
            )
        for segment in recording.segments:
            words = recording.texts[segment.name].value.split() if recording.texts else ()
            features = _features(segment, samples, rate)
            yield Utterance(segment.name, " ".join(words), features, recording.name, segment.start)


def read_folders(*folders: Path) -> tuple[list[list[Utterance]], int]:
    """Each folder's utterances, in the order of their ids, and the sample rate of them all."""
    reader = Reader()
    return [reader.read(list_folder(folder)) for folder in folders], reader.rate
