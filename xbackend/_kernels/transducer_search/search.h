// The transducer's search over a batch. It runs until it needs the networks, and says for what.
#pragma once

#include <memory>

#include "_kernels/beam_search/frame_kernel.h"
#include "_kernels/text/paths.h"
#include "_kernels/text/scorer.h"
#include "predictions.h"

namespace xb::transducer {

struct SearchOptions {
  int beam, blank, tokens, max_symbols;
  double prune;                // in nats, or infinity
  std::vector<int> durations;  // none for RNN-T
  std::shared_ptr<const AnyScorer> scorer;
};

// The pairs that the joiner must now be run on, after the predictions that are wanted.
struct Joins {
  std::vector<int64_t> frames, rows;
};

struct Found {
  double score, own_score, lm_score;
  int32_t spans;  // a kept list in its utterance's SpanStore
};

class Search {
 public:
  static std::unique_ptr<Search> make(SearchOptions options, int utterances);
  virtual ~Search() = default;

  // Gives an utterance more frames, which the joins call by numbers from `first` on.
  virtual void extend(int utterance, int64_t first, int count) = 0;
  // There are no joins once all frames are done.
  virtual const Joins& ask() = 0;
  // Takes the logits of one of those joins. False if they have no softmax.
  virtual bool answer(size_t join, const FrameKernel& kernel, const void* logits, bool single) = 0;
  // The best hypotheses if the utterance ended here, best first.
  virtual std::vector<Found> best(int utterance, int count) = 0;
  virtual const SpanStore& spans(int utterance) const = 0;

  Predictions predictions;
};

}  // namespace xb::transducer
