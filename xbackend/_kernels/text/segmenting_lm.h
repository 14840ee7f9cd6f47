// A model of words, in a script that does not show where they end.
//
// The text scores as its best division into words. That is a Viterbi search inside each state,
// which follows the kMostDivisions best at once. A word may end at any place where the script has
// no spaces, and only a known word may run across such a place. So an unknown word is one
// character, or one run of Latin letters.
#pragma once

#include "word_lm.h"

namespace xb {

class SegmentingLm {
 public:
  static constexpr int kMostDivisions = 8;

  struct Division : WordLm::State {
    bool has_crossed;  // whether the unfinished word runs across a place where it could have ended
  };

  struct State {
    Division divisions[kMostDivisions];  // the best first
    int count;                           // 0 once a closed vocabulary has ruled out all
    bool after_wide;                     // whether the last character has three bytes or more
  };

  // Unless words may end `anywhere`, they may beside a character of three bytes or more. Those
  // include every script that has no spaces, and a token's first byte tells them apart.
  SegmentingLm(WordLm words, bool anywhere) : words_(std::move(words)), anywhere_(anywhere) {}

  State start() const { return {{{words_.start(), false}}, 1, false}; }

  void prepare(State&, int) const {}

  void advance(State& state, int label) const {
    for (const char byte : words_.spelling(label)) {
      const bool starts = WordLm::starts_character(byte), is_wide = uint8_t(byte) >= 0xe0;
      const bool may_end =
          byte == kBoundary || (starts && (anywhere_ | is_wide | state.after_wide));
      // An unknown wide character is a word, so it has paid as one.
      const bool is_charged = starts && !is_wide;
      Division next[2 * kMostDivisions];
      int count = 0;
      for (int i = 0; i < state.count; ++i) {
        Division division = state.divisions[i];
        if (byte != kBoundary && (!may_end || WordLm::has_begun(division))) {
          Division longer = {division, division.has_crossed || may_end};
          words_.spell(longer, byte, is_charged);
          if (!(longer.has_crossed && WordLm::is_astray(longer))) add(longer, next, count);
        }
        if (!may_end || !can_end(division)) continue;
        words_.end_word(division);
        if (byte != kBoundary) words_.spell(division, byte, is_charged);
        add({division, false}, next, count);
      }
      keep_best(next, count, state);
      if (starts) state.after_wide = is_wide;
    }
  }

  LmFinal finish(const State& state) const {
    LmFinal best = {-HUGE_VAL, 0};
    for (int i = 0; i < state.count; ++i) {
      if (!can_end(state.divisions[i])) continue;
      const LmFinal own = words_.finish(state.divisions[i]);
      if (own.score - own.charge > best.score - best.charge) best = own;
    }
    return best;
  }

  double estimate(const State& state) const {
    return state.count ? words_.estimate(state.divisions[0]) : -HUGE_VAL;
  }

  bool is_whole(const State& state) const {
    const auto whole = [&](const Division& each) { return can_end(each) && words_.is_whole(each); };
    return std::any_of(state.divisions, state.divisions + state.count, whole);
  }

  uint64_t future(const State& state) const {
    uint64_t hash = state.after_wide;
    for (int i = 0; i < state.count; ++i) {
      const Division& each = state.divisions[i];
      const uint64_t behind = hash_of_score(estimate(state) - words_.estimate(each));
      hash = ngram::scramble(hash + words_.future(each) + ((2 * behind + each.has_crossed) << 32));
    }
    return hash;
  }

  Ceilings ceilings(const State& state) const {
    double best = -HUGE_VAL;
    for (int i = 0; i < state.count; ++i) {
      best = std::max(best, words_.estimate(state.divisions[i]) - state.divisions[i].lookahead);
    }
    const double ceiling = best + bonus() - estimate(state);
    return {ceiling, ceiling, ceiling, ~uint64_t(0)};
  }

  LabelBound bound(int label) const {
    const std::string& spelling = words_.spelling(label);
    const auto characters =
        std::count_if(spelling.begin(), spelling.end(), WordLm::starts_character);
    return {0, false, characters * bonus()};
  }

 private:
  double bonus() const { return std::max(0.0, words_.weights().word_bonus); }

  bool can_end(const Division& division) const {
    return !division.has_crossed || words_.is_known(division);
  }

  // Keeps the list in order, with only the better of two divisions that have the same future.
  void add(const Division& division, Division* list, int& count) const {
    const double score = words_.estimate(division);
    if (score == -HUGE_VAL) return;
    int place = int(std::find_if(list, list + count,
                                 [&](const Division& each) {
                                   return each.word == division.word &&
                                          each.hot_word == division.hot_word &&
                                          each.history == division.history &&
                                          each.has_crossed == division.has_crossed;
                                 }) -
                    list);
    if (place == count) ++count;
    else if (words_.estimate(list[place]) >= score) return;
    for (; place && words_.estimate(list[place - 1]) < score; --place)
      list[place] = list[place - 1];
    list[place] = division;
  }

  // One that has not crossed can go on with any text, so the best of those is always kept.
  static void keep_best(const Division* list, int count, State& state) {
    state.count = std::min(count, kMostDivisions);
    std::copy_n(list, state.count, state.divisions);
    const auto* const free =
        std::find_if(list, list + count, [](const Division& each) { return !each.has_crossed; });
    if (free != list + count && free - list >= kMostDivisions) {
      state.divisions[kMostDivisions - 1] = *free;
    }
  }

  WordLm words_;
  bool anywhere_;
};

}  // namespace xb
