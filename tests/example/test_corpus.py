"""Kaldi data folders as people really write them."""

import numpy as np
import pytest
import soundfile
from corpus import CorpusError, read_folders

SCP = "a my clips/one take.wav\nb two.wav\n"
TEXT = "a très bien\nb 你好\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my clips").mkdir()
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 2400)
    soundfile.write(tmp_path / "my clips" / "one take.wav", noise, 8000)
    soundfile.write(tmp_path / "two.wav", noise[:1600], 8000)
    soundfile.write(tmp_path / "wide.wav", noise, 16000)
    soundfile.write(tmp_path / "stereo.wav", noise.reshape(-1, 2), 8000)
    soundfile.write(tmp_path / "click.wav", noise[:10], 8000)
    (tmp_path / "notes.wav").write_text("not audio")
    return tmp_path


def read(folder, scp=SCP, text=TEXT):
    for name, content in (("wav.scp", scp), ("text", text)):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (utterances,), rate = read_folders(folder)
    return [(each.name, each.text, each.features.shape) for each in utterances], rate


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("a ", "a\t").replace("b ", "b \t ").replace("s b", "s\tb"),
        lambda text: "\n" + text.replace("\n", "  \n \n"),
        lambda text: "\n".join(reversed(text.splitlines())),
    ],
    ids=["clean", "CRLF", "BOM", "tabs", "blank lines", "unsorted"],
)
def test_untidy_files_read_as_clean_ones(folder, rewrite):
    expected = [("a", "très bien", (28, 40)), ("b", "你好", (18, 40))]
    assert read(folder, rewrite(SCP), rewrite(TEXT)) == (expected, 8000)


def test_a_relative_path_is_tried_from_the_current_folder_first(folder, monkeypatch):
    monkeypatch.chdir(folder / "my clips")
    (folder / "my clips" / "two.wav").write_bytes(
        (folder / "my clips" / "one take.wav").read_bytes()
    )
    assert read(folder)[0][1] == ("b", "你好", (28, 40))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("b gone.wav", "there is no recording gone.wav"),
        ("b notes.wav", "cannot be read as audio"),
        ("a two.wav", "duplicate id a, first at .*wav.scp:1"),
        ("b wide.wav", "16000 Hz, but 8000 Hz at .*wav.scp:1"),
        ("b touch ran |", "piped command"),
        ("b stereo.wav", "2 channels"),
        ("b click.wav", "shorter than one frame"),
        ("b", "no path"),
        ("b two.wav\0", "control character"),
        ("c two.wav", "c is not in .*text"),
    ],
)
def test_a_faulty_line_is_named(folder, monkeypatch, line, words):
    monkeypatch.chdir(folder)
    with pytest.raises(CorpusError, match=f"wav.scp:3: .*{words}"):
        read(folder, f"a two.wav\n\n{line}\n")
    assert not (folder / "ran").exists()


def test_faulty_files_are_named(folder):
    with pytest.raises(CorpusError, match=r"wav\.scp: No such file"):
        read_folders(folder)
    with pytest.raises(CorpusError, match="text:1: this line is not UTF-8"):
        read(folder, text="a très\n".encode("latin-1"))
    with pytest.raises(CorpusError, match=r"text:3: z is not in .*wav\.scp"):
        read(folder, text=TEXT + "z more\n")
    with pytest.raises(CorpusError, match="lists no utterance"):
        read(folder, scp="\n")
