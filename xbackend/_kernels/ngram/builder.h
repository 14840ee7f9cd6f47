// Builds a model from its n-grams, which must come in order of length.
#pragma once

#include <cmath>
#include <string>

#include "model.h"

namespace xb::ngram {

// Says what is wrong with a model. The reader adds the line.
struct BadModel {
  std::string message;
};

constexpr double kLogOf10 = 2.302585092994046;

struct Weights {
  float log_probability, backoff;
};

class ModelBuilder {
 public:
  // The counts are hints: memory grows only with what is added.
  ModelBuilder(int order, size_t expected_words, size_t expected_longer_ngrams)
      : expected_words_(expected_words), expected_longer_ngrams_(expected_longer_ngrams) {
    model_.order_ = order;
  }

  const Vocabulary& vocabulary() const { return model_.vocabulary_; }

  // False if the word is there already.
  bool add_word(std::string_view spelling, Weights weights) {
    if (vocabulary().find(spelling) != kAbsent) return false;
    append(kNoHistory, WordId(vocabulary().size()), 1, weights);
    model_.vocabulary_.add(spelling, expected_words_ + 1);  // <unk> may yet be added.
    return true;
  }

  // As in KenLM, <UNK> can stand for <unk>, and a model with neither gives it 10^-100.
  void close_vocabulary() {
    model_.sentence_start_ = required_word("<s>");
    model_.sentence_end_ = required_word("</s>");
    if (vocabulary().find("<UNK>") == kAbsent) add_word("<unk>", {float(-100 * kLogOf10), 0});
    model_.unknown_ = vocabulary().find("<unk>");
    if (model_.unknown_ == kAbsent) model_.unknown_ = vocabulary().find("<UNK>");
  }

  // The node of `length` words that start a longer n-gram. Pruning may have dropped them from
  // the file. They are then added, and `finish` gives them the probability of backing off.
  State context_node(State context, WordId word, int length) {
    const uint32_t node = model_.find(context, word);
    return node != kAbsent ? node : append_and_index(context, word, length, {NAN, 0});
  }

  // False if the n-gram is there already.
  bool add_ngram(State context, WordId word, int length, Weights weights) {
    if (model_.find(context, word) != kAbsent) return false;
    append_and_index(context, word, length, weights);
    return true;
  }

  // A node's suffix is the state that its word leads to from its context's suffix. That search
  // meets only shorter n-grams, so those are linked first.
  Model finish() {
    auto& nodes = model_.nodes_;
    nodes.shrink_to_fit();
    for (int length = 2; length <= model_.order_; ++length) {
      for (size_t id = vocabulary().size(); id < nodes.size(); ++id) {
        Model::Node& node = nodes[id];
        if (node.length != length) continue;
        const Model::Node& context = nodes[node.context];
        const Scored shorter = model_.score(context.suffix, node.word);
        node.suffix = shorter.next;
        if (std::isnan(node.log_probability)) {
          node.log_probability = context.backoff + shorter.log_probability;
        }
      }
    }
    return std::move(model_);
  }

 private:
  WordId required_word(const std::string& spelling) const {
    const WordId word = vocabulary().find(spelling);
    if (word != kAbsent) return word;
    throw BadModel{"the 1-grams end without " + spelling +
                   ". Train the model on sentences, so that it has both <s> and </s>"};
  }

  void append(State context, WordId word, int length, Weights weights) {
    if (length == model_.order_) weights.backoff = 0;  // No history is that long.
    model_.nodes_.push_back({context, word, uint32_t(length), weights.backoff != 0,
                             weights.log_probability, weights.backoff, kNoHistory});
  }

  uint32_t append_and_index(State context, WordId word, int length, Weights weights) {
    auto& nodes = model_.nodes_;
    if (nodes.size() > kMostNgrams) {
      throw BadModel{"with the contexts that the file leaves out, there are more than " +
                     std::to_string(kMostNgrams) + " n-grams. Prune the model"};
    }
    nodes[context].is_state = true;
    append(context, word, length, weights);
    model_.index_.add(expected_longer_ngrams_, [&](size_t id) {
      const Model::Node& node = nodes[vocabulary().size() + id];
      return Model::hash(node.context, node.word);
    });
    return uint32_t(nodes.size() - 1);
  }

  Model model_;
  size_t expected_words_, expected_longer_ngrams_;
};

}  // namespace xb::ngram
