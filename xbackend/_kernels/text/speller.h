// Tells which words a vocabulary of tokens can spell.
#pragma once

#include <string>

#include "trie.h"

namespace xb {

// A token's spelling is its text in UTF-8, with this wherever it ends a word.
constexpr char kBoundary = ' ';

// Calls visit(start, end) for each word of a spelling.
template <class Visit>
void for_each_word(std::string_view text, Visit visit) {
  size_t end = 0;
  for (size_t start; (start = text.find_first_not_of(kBoundary, end)) != text.npos;) {
    end = std::min(text.find(kBoundary, start), text.size());
    visit(start, end);
  }
}

inline size_t count_words(std::string_view text) {
  size_t count = 0;
  for_each_word(text, [&](size_t, size_t) { ++count; });
  return count;
}

class Speller {
 public:
  explicit Speller(const std::vector<std::string>& spellings) {
    for (const std::string_view spelling : spellings) {
      // A piece keeps the boundaries beside it, so that it fits only at that end of a word.
      for_each_word(spelling, [&](size_t start, size_t end) {
        start -= start > 0;
        const Trie::Node node = pieces_.insert(spelling.substr(start, end + 1 - start));
        is_piece_.resize(pieces_.size());
        is_piece_[node] = true;
      });
    }
  }

  bool can_spell(std::string_view word) {
    text_.assign(1, kBoundary).append(word).push_back(kBoundary);
    reached_.assign(text_.size() + 1, false);
    reached_[0] = reached_[1] = true;  // either boundary may come from another token
    for (size_t start = 0; start <= word.size(); ++start) {
      if (!reached_[start]) continue;
      Trie::Node node = Trie::kRoot;
      for (size_t end = start; end < text_.size() && (node = pieces_.child(node, text_[end]));) {
        reached_[++end] |= is_piece_[node];
      }
    }
    return reached_[word.size() + 1] || reached_[word.size() + 2];
  }

 private:
  Trie pieces_;
  std::vector<char> is_piece_, reached_;
  std::string text_;
};

}  // namespace xb
