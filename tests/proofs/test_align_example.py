"""examples/align.py on long recordings."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from corpus import read_table

pytestmark = [pytest.mark.pytorch, pytest.mark.timeout(900)]

ALIGN = Path(__file__).resolve().parents[2] / "examples" / "align.py"


@pytest.mark.parametrize("samples", [1600, 240_000, 240_330, 272_001, 800_123])
def test_the_pieces_give_each_frame_once(samples):
    import torch

    def processor(piece, **_):
        return {"audio": torch.from_numpy(piece)}

    def model(audio):
        """Each frame is its own first sample, with wav2vec 2.0's window and stride."""
        assert len(audio) <= 20 * 16000
        return SimpleNamespace(logits=audio.unfold(0, 400, 320)[None, :, :1])

    processor.feature_extractor = SimpleNamespace(sampling_rate=16000)
    run_in_pieces = runpy.run_path(str(ALIGN))["run_in_pieces"]
    logits, seconds = run_in_pieces(np.arange(samples, dtype=np.float32), model, processor)
    assert (logits[:, 0].tolist(), seconds) == (list(range(0, samples - 399, 320)), 0.02)


def test_joined_digits_with_three_stretches_left_out(shared_data, tmp_path):
    folder = shared_data / "digits" / "test"
    paths, texts = read_table(folder / "wav.scp"), read_table(folder / "text")
    audio = [soundfile.read(folder / paths[name].value)[0] for name in texts]
    soundfile.write(tmp_path / "joined.wav", np.concatenate(audio), 8000)
    edges = np.cumsum([0, *map(len, audio)]) / 8000
    said = [entry.value for entry in texts.values()]
    transcript = " ".join(["*", *said[10:45], "*", *said[62:97]])
    command = [sys.executable, ALIGN, "joined.wav", transcript]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    rows = [line.split("\t") for line in done.stdout.splitlines()[1:]]
    assert [row[3] for row in rows] == transcript.split()
    gaps = [[float(row[0]), float(row[1])] for row in rows if row[3] == "*"]
    np.testing.assert_allclose(gaps, edges[[[0, 10], [45, 62]]], atol=0.5)
    words, errors = (row for row in rows if row[3] != "*"), []
    for index in [*range(10, 45), *range(62, 97)]:
        own = [next(words) for _ in said[index].split()]
        errors.append(
            np.abs([float(own[0][0]), float(own[-1][1])] - edges[index : index + 2]).max()
        )
    print(f"{np.sum(np.less(errors, 0.5))} of {len(errors)}; the worst is {max(errors):.2f} s off")
    assert np.mean(np.less(errors, 0.5)) >= 0.95


@pytest.mark.parametrize("path", ["said.txt", "data/said", "what was said.txt"])
def test_a_mistyped_path_is_no_transcript(path):
    read_transcript = runpy.run_path(str(ALIGN))["read_transcript"]
    with pytest.raises(ValueError, match="no transcript at"):
        read_transcript(path)
    assert read_transcript("Yes and/or no.") == "Yes and/or no."
