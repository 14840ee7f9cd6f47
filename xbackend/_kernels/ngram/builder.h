// Builds a model from its n-grams, which must come in order of length.
#pragma once

#include <cmath>
#include <string>

#include "model.h"

namespace xb::ngram {

// Says what is wrong with a model.
struct BadModel {
  std::string message;
  size_t line = 0;  // 0 for the line that is being read
};

constexpr double kLogOf10 = 2.302585092994046;

struct Weights {
  float log_probability, backoff;
};

// What a file says of an n-gram, beside its words.
struct Entry {
  Weights weights;
  size_t line;
};

// A large model is far from the caches. So the builder takes n-grams a batch at a time, and starts
// every read of a batch before it waits for any.
class ModelBuilder {
 public:
  static constexpr size_t kBatch = 128;

  // The counts are hints: memory grows only with what is added.
  ModelBuilder(int order, size_t expected_words, size_t expected_longer_ngrams)
      : expected_words_(expected_words), expected_longer_ngrams_(expected_longer_ngrams) {
    model_.order_ = order;
  }

  const Vocabulary& vocabulary() const { return model_.vocabulary_; }

  void add_word(std::string_view spelling, Weights weights) {
    if (vocabulary().find(spelling) != kAbsent) {
      // A usual recipe adds a mark that is there already. As in KenLM, the first one counts.
      if (spelling == "</s>" || spelling == "<s>" || spelling == "<unk>") return;
      throw repeated(1);
    }
    append(kNoHistory, WordId(vocabulary().size()), 1, weights);
    model_.vocabulary_.add(spelling, expected_words_ + 1);  // <unk> may yet be added.
  }

  // As in KenLM, <UNK> can stand for <unk>. With neither, KenLM's 10^-100 would make a search
  // garble any word that the model lacks. So it counts as the rarest word, and at most as 10^-5.
  void close_vocabulary() {
    model_.sentence_start_ = required_word("<s>");
    model_.sentence_end_ = required_word("</s>");
    model_.unknown_ = vocabulary().find("<unk>");
    if (model_.unknown_ == kAbsent) model_.unknown_ = vocabulary().find("<UNK>");
    if (model_.unknown_ != kAbsent) return;
    model_.unknown_ = WordId(vocabulary().size());
    float rarest = float(-5 * kLogOf10);
    for (WordId word = 0; word < model_.unknown_; ++word) {
      const bool is_possible = model_.unigram(word) > -20 * kLogOf10;
      if (is_possible) rarest = std::min(rarest, model_.unigram(word));
    }
    add_word("<unk>", {rarest, 0});
  }

  // `words` has `length` for each entry, 2 or more. Pruning may have dropped an n-gram's context
  // from the file. That is then added, and `finish` gives it the probability of backing off.
  void add_ngrams(const std::vector<Entry>& entries, const std::vector<WordId>& words, int length) {
    std::vector<Key> keys(entries.size());
    for (size_t i = 0; i < keys.size(); ++i) keys[i].context = words[i * length];
    for (int known = 1; known < length; ++known) {
      for (size_t i = 0; i < keys.size(); ++i) keys[i].word = words[i * length + known];
      prefetch(keys);
      for (size_t i = 0; i < keys.size(); ++i) {
        const bool is_whole = known + 1 == length;
        const uint32_t node = model_.find(keys[i].context, keys[i].word);
        if (is_whole && node != kAbsent) throw repeated(length, entries[i].line);
        const Weights weights = is_whole ? entries[i].weights : Weights{NAN, 0};
        keys[i].context = node != kAbsent ? node : append_and_index(keys[i], known + 1, weights);
      }
    }
  }

  // Linking an n-gram meets only shorter ones, so those are linked first.
  Model finish() {
    model_.nodes_.shrink_to_fit();
    std::vector<uint32_t> batch;
    for (int length = 2; length <= model_.order_; ++length) {
      for (size_t id = vocabulary().size(); id < model_.nodes_.size(); ++id) {
        if (model_.nodes_[id].length == length) batch.push_back(uint32_t(id));
        if (batch.size() < kBatch && id + 1 < model_.nodes_.size()) continue;
        link(batch);
        batch.clear();
      }
    }
    return std::move(model_);
  }

 private:
  struct Key {
    State context;
    WordId word;
  };

  static BadModel repeated(int length, size_t line = 0) {
    return {"this repeats an earlier " + std::to_string(length) + "-gram. Keep only one", line};
  }

  void prefetch(const std::vector<Key>& keys) const {
    for (const Key& key : keys) {
      if (key.context == kNoHistory) continue;
      __builtin_prefetch(&model_.nodes_[key.context]);
      model_.index_.prefetch(Model::hash(key.context, key.word));
    }
    for (const Key& key : keys) {
      if (key.context == kNoHistory) {
        __builtin_prefetch(&model_.nodes_[key.word]);
      } else if (auto id = model_.index_.guess(Model::hash(key.context, key.word)); id != kAbsent) {
        __builtin_prefetch(&model_.nodes_[vocabulary().size() + id]);
      }
    }
  }

  // A node's suffix is the state that its word leads to from its context's suffix.
  void link(const std::vector<uint32_t>& batch) {
    auto& nodes = model_.nodes_;
    std::vector<Key> keys(batch.size());
    for (size_t i = 0; i < batch.size(); ++i) {
      keys[i] = {nodes[nodes[batch[i]].context].suffix, nodes[batch[i]].word};
    }
    prefetch(keys);
    for (size_t i = 0; i < batch.size(); ++i) {
      Model::Node& node = nodes[batch[i]];
      const Scored shorter = model_.score(keys[i].context, keys[i].word);
      node.suffix = shorter.next;
      if (std::isnan(node.log_probability)) {
        node.log_probability = nodes[node.context].backoff + shorter.log_probability;
      }
    }
  }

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

  uint32_t append_and_index(Key key, int length, Weights weights) {
    auto& nodes = model_.nodes_;
    if (nodes.size() > kMostNgrams) {
      throw BadModel{"with the contexts that the file leaves out, there are more than " +
                     std::to_string(kMostNgrams) + " n-grams. Prune the model"};
    }
    nodes[key.context].is_state = true;
    append(key.context, key.word, length, weights);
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
