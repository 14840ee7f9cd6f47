// The prefix scorer: it keeps the frames, and spreads the kernels' work over threads.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "_kernels/extension/batch.h"

namespace xb {

// A label of a prefix that is longer than its frames, in a list that runs back to the first such.
struct Surplus {
  int32_t label;
  std::shared_ptr<Surplus> before;

  // Left to itself, a long list would end by a recursion as deep.
  ~Surplus() {
    while (before.use_count() == 1) before = std::shared_ptr<Surplus>(std::move(before->before));
  }
};

// One hypothesis. It falls behind when frames are added, and catches up when it is next scored.
struct Prefix {
  uint64_t scorer;  // the `id` of the one that made it
  int utterance, frames = 0;
  // The frontier of the empty prefix and of each longer one up to this, which is all that catching
  // up needs of them. A prefix that has ended has none.
  std::vector<Frontier> lineage;
  std::unique_ptr<Probability[]> any, in_blank;  // after 0 to `frames` frames, padded
  // The lineage stops at the first prefix that is too long for the frames, since a copy of it costs
  // its length. The labels after that wait here for more frames.
  std::shared_ptr<Surplus> surplus;
  size_t surplus_count = 0;

  bool has_ended() const { return lineage.empty(); }
};

struct PrefixOptions {
  int classes, blank, eos;
  bool normalize;   // whether the logits go through a softmax
  bool increments;  // whether a score is relative to that of the prefix itself
  bool by_class;    // whether candidates' scores go in their classes' columns, beside that of eos
  bool silent;      // whether a prefix catches up on blanks alone, as in ESPnet, and not exactly
  double floor;     // the score of whatever is less probable, or impossible
};

// Its methods take checked arguments, and may be called from several threads.
class PrefixScorer {
 public:
  PrefixScorer(const PrefixKernel& kernel, size_t number_bytes, size_t utterances, PrefixOptions);

  // Adds each utterance's frames. If one of them has no softmax it adds none, and returns false.
  bool extend(const Batch& batch);

  std::vector<std::unique_ptr<Prefix>> start();

  std::vector<std::unique_ptr<Prefix>> advance(Threads, const std::vector<Prefix*>& parents,
                                               const std::vector<int32_t>& labels);

  // `candidates` has `count` for each prefix, or is null for all classes. `scores` has a row for
  // each prefix, of `count` numbers unless they go by class.
  void score(Threads, const std::vector<Prefix*>& prefixes, const int32_t* candidates, int count,
             char* scores);

  size_t utterances() const { return recordings_.size(); }

  const uint64_t id;
  const size_t number_bytes;
  const PrefixOptions options;

 private:
  struct Recording {
    std::vector<std::unique_ptr<char[]>> blocks;
    std::vector<char*> tiles;
    std::vector<double> offsets;
    std::vector<Probability> blanks;
    int frames = 0;
  };

  TiledFrames frames_of(const Prefix&) const;
  void make_room(Recording&, int frames) const;
  void read_blanks(Recording&, int frames) const;
  void catch_up(Threads, const std::vector<Prefix*>& prefixes);
  template <class R>
  void score_one(const Prefix&, const int32_t* candidates, int count, R* row, R* listed,
                 char* workspace) const;

  const PrefixKernel& kernel_;
  std::vector<Recording> recordings_;
  std::vector<int32_t> all_classes_;
  std::mutex mutex_;
};

}  // namespace xb
