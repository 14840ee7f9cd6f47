// CTC prefix beam search over one utterance, a frame at a time.
#pragma once

#include <memory>
#include <vector>

#include "_kernels/extension/kernel.h"
#include "_kernels/text/paths.h"
#include "_kernels/text/scorer.h"

namespace xb {

struct SearchOptions {
  static constexpr int kWidestBeam = 1 << 22;

  int beam, nbest, blank, classes;
  double prune;                  // in nats, or infinity
  const AnyScorer* scorer;       // null with neither a language model nor hot words
  const std::string* spellings;  // null unless prefixes of one text should make room for others
};

struct Chunk {
  const char* logits;  // each frame is `classes` contiguous numbers
  ptrdiff_t stride;
  int count;
  bool single;  // float32, or else float64
};

struct Found {
  double score, ctc_score, lm_score;
  int32_t spans;  // a kept list in the search's SpanStore
};

class Search {
 public:
  static std::unique_ptr<Search> make(const SearchOptions& options, const InstructionSet& kernels);
  virtual ~Search() = default;

  // Forgets all frames and spans.
  virtual void restart() = 0;
  // False if a frame has no softmax. It has then taken only some of the frames before that one.
  virtual bool advance(const Chunk& frames) = 0;
  // The best hypotheses if the utterance ended here, best first. The search can go on afterwards.
  virtual std::vector<Found> best(int count) = 0;
  virtual const SpanStore& spans() const = 0;
};

}  // namespace xb
