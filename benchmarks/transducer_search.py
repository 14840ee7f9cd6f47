"""Times `TransducerDecoder` on one thread, in Markdown.

By default the peer is ESPnet 0.10.6's default search, on ESPnet's own LSTM predictor and joiner,
which first learn a made-up language. Given recordings, it is transformers' `generate` on Parakeet.
A peer is timed as it comes, and with oneDNN off, as the decoder runs. No encoder is timed.
"""

import argparse
import time
from unittest import mock

import jiwer
import torch

import xbackend as xb

CLASSES, UNITS, FEATURES = 300, 320, 32
FRAMES_IN_A_LABEL = 4


def race(ours, theirs, rounds):
    """The best time in ms and the result: ours, the peer's, and the peer's without oneDNN."""

    def timed(search, mkldnn):
        torch.backends.mkldnn.enabled = mkldnn
        with torch.no_grad():
            start = time.perf_counter()
            found = search()
            return 1000 * (time.perf_counter() - start), found

    turns = [[timed(ours, True), timed(theirs, True), timed(theirs, False)] for _ in range(rounds)]
    return [min(each) for each in zip(*turns, strict=True)]


def times(ours, *theirs):
    return " | ".join([f"{ours[0]:.0f}", *(f"{x[0]:.0f} ({x[0] / ours[0]:.1f}x)" for x in theirs)])


def lstm_step(embed, lstm, project):
    def predict(labels, state):
        state = state and [each.transpose(0, 1).contiguous() for each in state]
        outputs, state = lstm(embed(labels)[:, None], state)
        return project(outputs[:, 0]), [each.transpose(0, 1) for each in state]

    return predict


class Language(torch.nn.Module):
    """Each label has 20 that may follow it, and is some frames of its own noisy pattern."""

    def __init__(self):
        from espnet.nets.pytorch_backend.transducer.joint_network import JointNetwork
        from espnet.nets.pytorch_backend.transducer.rnn_decoder import RNNDecoder

        super().__init__()
        self.patterns = torch.randn(CLASSES, FEATURES)
        self.followers = 1 + (
            torch.arange(CLASSES)[:, None] + torch.randint(CLASSES - 2, (CLASSES, 20))
        ) % (CLASSES - 1)
        self.encoder = torch.nn.Conv1d(FEATURES, UNITS, 5, padding=2)
        self.decoder = RNNDecoder(CLASSES, "lstm", 1, UNITS, UNITS)
        self.decoder.set_device("cpu")
        self.joint = JointNetwork(CLASSES, UNITS, UNITS, UNITS, "tanh")

    def forward(self, batch, count):
        labels = [torch.zeros(batch, dtype=torch.long)]
        for _ in range(count):
            labels.append(self.followers[labels[-1], torch.randint(20, (batch,))])
        labels = torch.stack(labels, 1)
        heard = self.patterns[labels[:, 1:].repeat_interleave(FRAMES_IN_A_LABEL, 1)]
        heard = heard + 1.3 * torch.randn_like(heard)
        return self.encoder(heard.transpose(1, 2)).transpose(1, 2), labels

    def learn(self, steps):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.006, total_steps=steps)
        for _ in range(steps):
            frames, labels = self(12, 6)
            sides = self.joint.lin_enc(frames), self.joint.lin_dec(self.decoder(labels))
            optimizer.zero_grad()
            xb.joint_transducer_loss(
                *sides, *self.joint.lin_out.parameters(), labels[:, 1:]
            ).backward()
            optimizer.step()
            schedule.step()


def against_espnet(options):
    from espnet.nets.beam_search_transducer import BeamSearchTransducer

    model = Language()
    model.learn(options.steps)
    joint, predictor = model.eval().joint, model.decoder
    predict = lstm_step(predictor.embed, predictor.decoder[0], joint.lin_dec)
    decoder = xb.TransducerDecoder(None, predict, lambda *x: joint.lin_out(torch.tanh(x[0] + x[1])))
    with torch.no_grad():
        frames, labels = model(16, 40)

    def wer(found):
        texts = ([" ".join(map(str, each)) for each in x] for x in (labels[:, 1:].tolist(), found))
        return f"{100 * jiwer.wer(*texts):.2f}%"

    print("| 16 utterances of 160 frames | ms | ESPnet | Without oneDNN | WER | ESPnet's |")
    print("|---|--:|--:|--:|--:|--:|")
    for beam in 1, 4, 8:
        search, peer = decoder.replace(beam=beam), BeamSearchTransducer(predictor, joint, beam)
        runs = race(
            lambda search=search: [each[0].labels for each in search(joint.lin_enc(frames))],
            lambda peer=peer: [peer(each)[0].yseq[1:] for each in frames],
            options.rounds,
        )
        print(
            f"| Beam {beam} | {times(*runs)} | {wer(runs[0][1])} | {wer(runs[1][1])} |", flush=True
        )


def against_transformers(options):
    from transformers import AutoModelForTDT, AutoProcessor
    from transformers.audio_utils import load_audio

    processor = AutoProcessor.from_pretrained(options.model)
    model = AutoModelForTDT.from_pretrained(options.model).eval()
    config, predictor = model.config, model.decoder
    decoder = xb.TransducerDecoder(
        processor.tokenizer.convert_ids_to_tokens(range(config.vocab_size)),
        lstm_step(predictor.embedding, predictor.lstm, predictor.decoder_projector),
        model.joint,
        blank=config.blank_token_id,
        durations=config.durations,
        beam=1,
    )
    audio = [load_audio(each, 16_000, backend="soundfile") for each in options.recordings]
    print(
        "| Recordings | ms | `generate` | Without oneDNN | The same text |\n|---|--:|--:|--:|---|"
    )
    for batch in [[each] for each in audio] + [audio] * (len(audio) > 1):
        inputs = processor(batch, sampling_rate=16_000)
        with torch.no_grad():
            heard = model.get_audio_features(**inputs, output_attention_mask=True)
        with mock.patch.object(model, "get_audio_features", return_value=heard):
            runs = race(
                lambda x=heard: [
                    y[0].text for y in decoder(x.pooler_output, x.attention_mask.sum(1))
                ],
                lambda x=inputs: processor.batch_decode(
                    model.generate(**x).sequences, skip_special_tokens=True
                ),
                options.rounds,
            )
        label = f"{len(batch)}, {sum(map(len, batch)) / 16_000:.0f} s"
        print(f"| {label} | {times(*runs)} | {runs[0][1] == runs[1][1]} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, default=1200, help="of the made-up language's training"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    (against_transformers if options.recordings else against_espnet)(options)


if __name__ == "__main__":
    main()
