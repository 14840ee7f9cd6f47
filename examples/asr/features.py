"""Log-mel features, and random changes to them that keep a small corpus from being memorised."""

import kaldi_native_fbank
import numpy as np

BINS = 40
_DYNAMIC_RANGE = 14.0  # in nats, about 60 dB; digital silence would otherwise dominate the variance


def log_mel(samples: np.ndarray, rate: int) -> np.ndarray:
    """(frames, BINS), normalised as a whole: bin by bin, a short word would lose its spectrum."""
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq = rate
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = BINS
    extractor = kaldi_native_fbank.OnlineFbank(options)
    extractor.accept_waveform(rate, (samples * 32768).tolist())
    extractor.input_finished()
    frames = np.array([extractor.get_frame(index) for index in range(extractor.num_frames_ready)])
    if not len(frames):
        return np.empty((0, BINS), np.float32)
    frames = np.maximum(frames, frames.max() - _DYNAMIC_RANGE)
    return ((frames - frames.mean()) / (frames.std() + 1e-5)).astype(np.float32)


def augment(features: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Change the tempo, the gain and offset of each bin, and mask some bins and frames."""
    count = max(1, round(len(features) * generator.uniform(0.9, 1.2)))
    changed = features[np.linspace(0, len(features) - 1, count).round().astype(int)]
    changed = changed * generator.uniform(0.85, 1.15) + generator.normal(0, 0.15, BINS)
    low = generator.integers(BINS)
    changed[:, low : low + generator.integers(7)] = 0
    for start in generator.integers(count, size=count // 100):
        changed[start : start + generator.integers(6)] = 0
    return changed.astype(np.float32)
