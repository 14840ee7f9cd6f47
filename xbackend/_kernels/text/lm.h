// What the ways of reading a language model share. Each way is a class with
//
//   State                       all that the score of a continuation depends on
//   start(), prepare(from, label), advance(state, label), finish(state)
//   estimate(state)             the score so far, with a guess for what is unfinished
//   is_whole(state)             whether the utterance may end here
//   future(state)               a hash, equal for states that add the same to any continuation
//   ceilings(state), bound(label)
//
// `prepare` lets a state keep an answer that all its continuations need.
#pragma once

#include <cmath>
#include <memory>
#include <optional>

#include "_kernels/ngram/model.h"
#include "speller.h"

namespace xb {

struct LmWeights {
  double lm_weight, word_bonus;
  std::optional<double> unknown_penalty;  // in place of the weighted score of <unk>

  bool is_closed() const { return unknown_penalty == HUGE_VAL; }

  double weighted(float log_probability) const {
    // The floor keeps a model's "impossible" from rounding away the score that it is added to.
    return lm_weight * std::clamp(log_probability, -1e4f, 1e4f);
  }

  double of_unknown(float log_probability) const {
    return unknown_penalty ? -*unknown_penalty : weighted(log_probability);
  }
};

// If the utterance ends here: the exact score, and the estimate's charge for unknown words.
struct LmFinal {
  double score, charge;
};

// Bounds on how a label changes the estimate, which are much quicker than finding out. A label adds
// at most its gain to the ceiling for its kind. Within a word, one whose first byte is not among
// `next_bytes` leaves the lexicon and the hot words, and adds nothing to `astray`.
//
// With a model of tokens, `next_bytes` and `first_byte` are sets of its words. A label that is not
// among them adds at most its gain and its level's score to `astray`.
struct Ceilings {
  double within_word, ending_word, astray;
  uint64_t next_bytes;
  const uint8_t* levels;
};

struct LabelBound {
  uint64_t first_byte;  // as a set; 0 if `astray` does not apply
  bool ends_word;
  double gain;         // 0 or more
  ngram::WordId word;  // its place in `levels`
  bool is_tight;       // whether the bound by its level is nearly its score
};

inline uint64_t first_byte_of(std::string_view spelling) {
  return spelling.empty() || spelling.find(kBoundary) != spelling.npos ? 0
                                                                       : Trie::bit_of(spelling[0]);
}

// Scores that differ only by rounding mostly get the same.
inline uint64_t hash_of_score(double score) { return int64_t(std::clamp(score, -1e9, 1e9) * 4096); }

struct NoLm {
  struct State {};

  State start() const { return {}; }
  void prepare(State&, int) const {}
  void advance(State&, int) const {}
  LmFinal finish(State) const { return {}; }
  double estimate(State) const { return 0; }
  bool is_whole(State) const { return true; }
  uint64_t future(State) const { return 0; }
  Ceilings ceilings(State) const { return {}; }
  LabelBound bound(int) const { return {~uint64_t(0), false, 0}; }
};

}  // namespace xb
