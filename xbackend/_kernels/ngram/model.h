// A back-off n-gram model. With h' for the history h less its oldest word,
//
//   log P(w | h) = log_probability(h w)            if the model lists the n-gram h w,
//                = backoff(h) + log P(w | h')      otherwise; an unlisted h has a back-off of 0.
//
// Each n-gram is a node, found by its last word and the node of the words before it. A node links
// to its longest suffix that can affect a later word, so one node stands for a whole history.
// A model never changes once it is built, so threads may share it. Logarithms are natural.
#pragma once

#include "vocabulary.h"

namespace xb::ngram {

constexpr int kHighestOrder = 16;
constexpr size_t kMostWords = 50'000'000, kMostNgrams = 2'000'000'000;

// A history. Two that have the same state give the same score to every continuation.
using State = uint32_t;
constexpr State kNoHistory = kAbsent;

struct Scored {
  float log_probability;  // always finite
  State next;
};

class Model {
 public:
  struct Node {
    State context;
    uint32_t word : 26, length : 5;
    uint32_t is_state : 1;  // whether it has a back-off or starts a longer n-gram
    float log_probability, backoff;
    State suffix;
  };
  static_assert(sizeof(Node) == 20 && kMostWords < 1 << 26 && kHighestOrder < 1 << 5);

  // The unigrams come first, so a word's id is also its node.
  uint32_t size() const { return uint32_t(nodes_.size()); }
  const Node& node(uint32_t id) const { return nodes_[id]; }

  int order() const { return order_; }

  // It always holds the three special words, which no decoder should spell out.
  const Vocabulary& vocabulary() const { return vocabulary_; }
  WordId sentence_end() const { return sentence_end_; }
  WordId unknown() const { return unknown_; }
  bool is_special(WordId word) const {
    return word == sentence_start_ || word == sentence_end_ || word == unknown_;
  }

  WordId word_or_unknown(std::string_view spelling) const {
    const WordId word = vocabulary_.find(spelling);
    return word == kAbsent ? unknown_ : word;
  }

  float unigram(WordId word) const { return nodes_[word].log_probability; }

  // The state after <s>. To end a sentence, score sentence_end().
  State start() const { return state_after(sentence_start_); }

  Scored score(State state, WordId word) const {
    float backoff = 0;
    for (; state != kNoHistory; state = nodes_[state].suffix) {
      const uint32_t node = find(state, word);
      if (node != kAbsent) return {backoff + nodes_[node].log_probability, state_after(node)};
      backoff += nodes_[state].backoff;
    }
    return {backoff + unigram(word), state_after(word)};
  }

 private:
  friend class ModelBuilder;

  Model() = default;

  static uint64_t hash(State context, WordId word) {
    return scramble(uint64_t(context) << 32 | word);
  }

  // The node of a longer n-gram than a unigram, or kAbsent.
  uint32_t find(State context, WordId word) const {
    const uint32_t first = uint32_t(vocabulary_.size());
    const uint32_t id = index_.find(hash(context, word), [&](uint32_t id) {
      return nodes_[first + id].context == context && nodes_[first + id].word == word;
    });
    return id == kAbsent ? kAbsent : first + id;
  }

  State state_after(uint32_t node) const {
    return nodes_[node].is_state ? node : nodes_[node].suffix;
  }

  Vocabulary vocabulary_;
  GrowingArray<Node> nodes_;
  HashIndex index_;  // of the nodes after the unigrams
  int order_ = 0;
  WordId sentence_start_ = kAbsent, sentence_end_ = kAbsent, unknown_ = kAbsent;
};

}  // namespace xb::ngram
