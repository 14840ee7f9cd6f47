// The words of a language model, numbered from 0 in the order of its file.
#pragma once

#include <string_view>

#include "containers.h"

namespace xb::ngram {

using WordId = uint32_t;

class Vocabulary {
 public:
  Vocabulary() { starts_.push_back(0); }

  size_t size() const { return starts_.size() - 1; }

  std::string_view operator[](WordId word) const {
    return {&text_[starts_[word]], size_t(starts_[word + 1] - starts_[word])};
  }

  // kAbsent if there is no such word.
  WordId find(std::string_view spelling) const {
    return index_.find(hash(spelling), [&](WordId word) { return (*this)[word] == spelling; });
  }

  // `find` for many spellings at once, whose waits for memory then overlap.
  std::vector<WordId> find_all(const std::vector<std::string_view>& spellings) const {
    const size_t count = spellings.size();
    std::vector<uint64_t> hashes(count);
    std::vector<WordId> words(count);
    for (size_t i = 0; i < count; ++i) index_.prefetch(hashes[i] = hash(spellings[i]));
    for (size_t i = 0; i < count; ++i) {
      words[i] = index_.guess(hashes[i]);
      if (words[i] != kAbsent) __builtin_prefetch(&starts_[words[i]]);
    }
    for (const WordId word : words) {
      if (word != kAbsent) __builtin_prefetch(&text_[starts_[word]]);
    }
    for (size_t i = 0; i < count; ++i) {
      if (words[i] != kAbsent && (*this)[words[i]] != spellings[i]) words[i] = find(spellings[i]);
    }
    return words;
  }

  // The spelling must be new and not empty.
  void add(std::string_view spelling, size_t expected_size) {
    text_.append(spelling.data(), spelling.size());
    starts_.push_back(text_.size());
    index_.add(expected_size, [&](size_t word) { return hash((*this)[WordId(word)]); });
  }

 private:
  static uint64_t hash(std::string_view spelling) {
    return scramble(std::hash<std::string_view>()(spelling));
  }

  GrowingArray<char> text_;
  GrowingArray<size_t> starts_;
  HashIndex index_;
};

}  // namespace xb::ngram
