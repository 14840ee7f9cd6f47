// Bounds on a model's log-probabilities that take one byte's read, where a score takes several
// searches of a hash table. A search of tokens asks for many scores and uses few.
//
// A history that many words continue has a row, with each word's level: how far below 0 it is at
// least, in eighths of a nat. Any other history backs off to one of those, but for a few words.
#pragma once

#include <cmath>

#include "_kernels/ngram/model.h"

namespace xb {

class Outlooks {
 public:
  static constexpr int kLevels = 256;
  static constexpr float kLevelsInANat = 8;

  // log P(word) <= backoff - level / kLevelsInANat, unless the word's bit is among `others`.
  struct Outlook {
    uint64_t others;
    float backoff;
    uint32_t row;
  };

  static uint64_t bit_of(ngram::WordId word) { return uint64_t(1) << word % 64; }

  explicit Outlooks(const ngram::Model& model) : words_(model.vocabulary().size()) {
    // The n-grams, grouped by their contexts.
    std::vector<uint32_t> starts(model.size() + 2), children(model.size() - words_);
    for (uint32_t id = words_; id < model.size(); ++id) ++starts[model.node(id).context + 2];
    for (size_t i = 2; i < starts.size(); ++i) starts[i] += starts[i - 1];
    for (uint32_t id = words_; id < model.size(); ++id) {
      children[starts[model.node(id).context + 1]++] = id;
    }

    uint32_t count = model.size();
    while (count && !model.node(count - 1).is_state) --count;
    outlooks_.resize(count);
    for (ngram::WordId word = 0; word < words_; ++word) rows_.push_back(level(model.unigram(word)));
    // A history's suffix is shorter than it, so it has its outlook by then.
    for (uint32_t length = 1; length < uint32_t(model.order()); ++length) {
      for (uint32_t id = 0; id < count; ++id) {
        const auto& node = model.node(id);
        if (!node.is_state || node.length != length) continue;
        Outlook& own = outlooks_[id] = of(node.suffix);
        own.backoff += node.backoff;
        for (uint32_t i = starts[id]; i < starts[id + 1]; ++i) {
          own.others |= bit_of(model.node(children[i]).word);
        }
        if ((starts[id + 1] - starts[id]) * kMostBytesForAnNgram >= words_) {
          add_row(model, id, own);
        }
      }
    }
  }

  Outlook of(ngram::State history) const {
    return history == ngram::kNoHistory ? Outlook{} : outlooks_[history];
  }

  const uint8_t* levels(const Outlook& outlook) const {
    return &rows_[size_t(outlook.row) * words_];
  }

 private:
  static constexpr size_t kMostBytesForAnNgram = 32;

  static uint8_t level(float log_probability) {
    return uint8_t(std::clamp(-log_probability * kLevelsInANat, 0.0f, kLevels - 1.0f));
  }

  void add_row(const ngram::Model& model, ngram::State history, Outlook& outlook) {
    rows_.resize(rows_.size() + words_);
    uint8_t* const row = &rows_[rows_.size() - words_];
    const uint8_t* const shorter = levels(outlook);
    for (ngram::WordId word = 0; word < words_; ++word) {
      row[word] =
          level(outlook.others & bit_of(word) ? model.score(history, word).log_probability
                                              : outlook.backoff - shorter[word] / kLevelsInANat);
    }
    outlook = {0, 0, uint32_t(rows_.size() / words_ - 1)};
  }

  uint32_t words_;
  std::vector<Outlook> outlooks_;  // for each node, up to the last that is a history
  std::vector<uint8_t> rows_;
};

}  // namespace xb
