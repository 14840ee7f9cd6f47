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
