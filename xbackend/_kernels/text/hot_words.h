// Finds hot words and phrases in a transcript as it grows, with an Aho-Corasick automaton over
// bytes. Each phrase has a boundary at both ends, so it matches whole words only.
#pragma once

#include <algorithm>
#include <numeric>

#include "speller.h"

namespace xb {

class HotWords {
 public:
  using State = Trie::Node;

  struct Phrase {
    std::string_view text;  // with one boundary after each word
    double bonus;
  };

  explicit HotWords(const std::vector<Phrase>& phrases) {
    start_ = trie_.insert({&kBoundary, 1});
    states_.resize(trie_.size());
    for (const auto& [text, bonus] : phrases) {
      State state = trie_.insert(kBoundary + std::string(text));
      states_.resize(trie_.size());
      states_[state].reward = bonus;
      for (size_t matched = text.size() - 1; matched > 0; --matched) {
        double& credit = states_[state = trie_.parent(state)].credit;
        credit = std::max(credit, bonus * matched / text.size());
      }
    }
    link_suffixes();
  }

  State start() const { return start_; }

  // Moves on, and returns the bonuses of the phrases that end there. Boundaries in a row are one.
  double read(State& state, char byte) const {
    if (byte == kBoundary && trie_.byte(state) == kBoundary) return 0;
    state = after(state, byte);
    return states_[state].reward;
  }

  // A share of the bonus for a phrase that has begun, which keeps it in the beam until it ends.
  double credit(State state) const { return states_[state].credit; }
  // The most that one byte can add in rewards and credit, from this state or from any.
  double steepest(State state) const { return std::max(0.0, states_[state].top - credit(state)); }
  double steepest() const { return steepest_; }
  // Any other byte ends every phrase that has begun.
  uint64_t next_bytes(State state) const { return states_[state].next_bytes; }

 private:
  struct Entry {
    double reward = 0, credit = 0;
    double top = 0;  // the highest reward plus credit of any next state
    uint64_t next_bytes = 0;
    State suffix = Trie::kRoot;  // the longest proper suffix that is a state too
  };

  State after(State state, char byte) const {
    for (;; state = states_[state].suffix) {
      const State child = trie_.child(state, byte);
      if (child || state == Trie::kRoot) return child;
    }
  }

  void link_suffixes() {
    std::vector<uint32_t> depths(trie_.size());
    std::vector<State> order(trie_.size() - 1);
    std::iota(order.begin(), order.end(), 1);
    for (const State state : order) depths[state] = depths[trie_.parent(state)] + 1;
    std::sort(order.begin(), order.end(), [&](State a, State b) { return depths[a] < depths[b]; });
    for (const State state : order) {
      Entry &entry = states_[state], &parent = states_[trie_.parent(state)];
      if (state != start_) entry.suffix = after(parent.suffix, trie_.byte(state));
      entry.reward += states_[entry.suffix].reward;
      entry.credit = std::max(entry.credit, credit(entry.suffix));
      entry.next_bytes = trie_.next_bytes(state) | next_bytes(entry.suffix);
      parent.top = std::max(parent.top, entry.reward + entry.credit);
    }
    for (const State state : order) {
      states_[state].top = std::max(states_[state].top, states_[states_[state].suffix].top);
      steepest_ = std::max(steepest_, steepest(state));
    }
  }

  Trie trie_;
  std::vector<Entry> states_;
  State start_;
  double steepest_ = 0;
};

}  // namespace xb
