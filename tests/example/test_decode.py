"""decode.py, against decoding each utterance alone. An untrained model babbles, which will do."""

import runpy
import sys
from pathlib import Path

import jiwer
import pytest
import soundfile
import synthetic
from corpus import read_folders, read_table
from recogniser import Alphabet, make_model

import xbackend as xb

DECODE = Path(synthetic.__file__).with_name("decode.py")
ALPHABET = Alphabet(["no go"])
TOKENS = ["", *ALPHABET.characters]
ARPA = "\\data\\\nngram 1=5\n\\1-grams:\n-1 <s>\n-1 </s>\n-9 <unk>\n-0.5 no\n-0.5 go\n\\end\\\n"


@pytest.fixture
def model(backend, tmp_path, monkeypatch):
    """Saved as train.py saves it, in the current folder beside a data folder."""
    monkeypatch.chdir(tmp_path)
    synthetic.write_folder(Path("data"), 3, seed=0)
    model = make_model(backend, ALPHABET, seed=1)
    trained_on = {"characters": ALPHABET.characters, "sample_rate": synthetic.RATE}
    xb.save("model.safetensors", model, extra={"data": trained_on})
    return model


@pytest.fixture
def decode(backend, model, monkeypatch, capfd):
    def decode(*arguments):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setattr(sys, "argv", ["", "--backend", backend, "--devices", "cpu", *arguments])
        runpy.run_path(str(DECODE), run_name="__main__")
        return capfd.readouterr()

    return decode


def one_by_one(model, **options):
    (utterances,), _ = read_folders(Path("data"))
    backend = xb.backend_of(model)
    decoder, found = xb.CTCDecoder(TOKENS, **options), {}
    for each in utterances:
        logits, _ = model(*(xb.asarray(part, backend=backend) for part in xb.pad([each.features])))
        found[each.name] = decoder(logits)[0][0]
    return found


def test_segments_on_two_devices_with_a_language_model_and_hot_words(decode, model):
    recording = "synthetic-data000"
    Path("data/segments").write_text(f"a {recording} 0.25 -1\nb {recording} 0 0.25\n")
    Path("data/text").write_text("a go no\nb no\n")
    Path("words.arpa").write_text(ARPA)
    Path("hot.txt").write_bytes("\ufeffgo on\r\n\r\nnoon\r\n".encode())
    flags = "--devices cpu,cpu --lm words.arpa --hotwords hot.txt --beam 9"
    printed = decode("model.safetensors", "data", *flags.split())

    found = one_by_one(model, lm="words.arpa", hotwords=["go on", "noon"], beam=9)
    texts = {name: best.text for name, best in found.items()}
    assert {k: v.value for k, v in read_table(Path("decoded/hyp.txt")).items()} == texts
    assert f"WER {100 * jiwer.wer(['go no', 'no'], list(texts.values())):.2f}% on 2" in printed.out
    assert "100%" in printed.err
    rows = [line.split() for line in Path("decoded/words.ctm").read_text().splitlines()]
    words = [(start, word) for name, start in (("b", 0), ("a", 0.25)) for word in found[name].words]
    assert len(rows) > 1
    for row, (start, word) in zip(rows, words, strict=True):
        assert [*row[:2], row[4]] == [recording, "1", word.text]
        numbers = start + 0.03 * word.start, 0.03 * (word.end - word.start), word.confidence
        assert [float(row[i]) for i in (2, 3, 5)] == pytest.approx(numbers, abs=0.006)


def test_recordings_and_a_folder_without_text_print_what_is_said(decode, model):
    expected = "".join(f"{name} {best.text}\n" for name, best in one_by_one(model).items())
    assert decode("model.safetensors", *map(str, Path("data").glob("*.wav"))).out == expected
    Path("data/text").unlink()
    assert decode("model.safetensors", "data").out == expected


def test_a_mistake_is_one_line_and_no_results(decode, model):
    soundfile.write("wide.wav", [0.0] * 1600, 16000)
    xb.save("bare.safetensors", model)
    Path("upper.arpa").write_text(ARPA.replace("no", "NO").replace("go", "GO"))
    for arguments, message in [
        ("model.safetensors wide.wav", "16000 Hz, but 8000 Hz in the data of model.safetensors"),
        ("model.safetensors absent.wav", "no recording or data folder absent.wav"),
        ("model.safetensors wide.wav wide.wav", "both have the id wide"),
        ("model.safetensors data wide.wav", "one data folder, or only recordings"),
        ("model.safetensors data --lm upper.arpa", "letter case"),
        ("model.safetensors data --lm absent.arpa", "no language model"),
        ("model.safetensors data --model transducer", "holds a ctc model"),
        ("bare.safetensors data", "checkpoint of train.py"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{message}"):
            decode(*arguments.split())
    assert not Path("decoded").exists()
