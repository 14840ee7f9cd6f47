// What a language model and hot words add to the score of a label sequence:
//
//   lm_weight * log P(words or tokens, </s>) + word_bonus * words + the bonus of each match.
//
// A search ranks by an estimate, which also guesses at what is unfinished. The estimate decides
// what survives, and is never part of a final score. A scorer never changes, so threads share it.
//
// An unfinished word counts as the likeliest unigram that it could become, and a hot word that has
// begun has the share of its bonus that it has spelled. An unknown word is charged 1.5 nats times
// lm_weight for each character: <unk> is the probability of all unknown words together, so without
// the charge misspellings would win. In a script without spaces, each prefix follows its eight best
// divisions into words.
#pragma once

#include <variant>

#include "hot_words.h"
#include "segmenting_lm.h"
#include "token_lm.h"

namespace xb {

struct Final {
  double score, lm_score;
  double charge;  // the estimate's, for unknown words
};

template <class Lm>
class Scorer {
 public:
  static constexpr bool kHasLevels = std::is_same_v<Lm, TokenLm>;

  struct Context {
    typename Lm::State lm;
    double rewards;
    HotWords::State phrase;
  };

  // `spellings` has each class's, as the hot words read it.
  Scorer(Lm lm, LmWeights weights, std::vector<std::string> spellings,
         const std::vector<HotWords::Phrase>& phrases)
      : lm_(std::move(lm)),
        hot_words_(phrases),
        spellings_(std::move(spellings)),
        largest_bonus_(std::abs(weights.word_bonus)),
        can_lose_(weights.is_closed()) {
    for (size_t label = 0; label < spellings_.size(); ++label) {
      const std::string& spelling = spellings_[label];
      LabelBound bound = lm_.bound(int(label));
      if (!phrases.empty() && !kHasLevels) bound.first_byte &= first_byte_of(spelling);
      bound.is_tight &= phrases.empty();
      // The ceiling covers the first byte.
      if (!spelling.empty()) bound.gain += (spelling.size() - 1) * hot_words_.steepest();
      highest_gain_ = std::max(highest_gain_, bound.gain);
      bounds_.push_back(bound);
    }
    for (const HotWords::Phrase& phrase : phrases) {
      largest_bonus_ = std::max(largest_bonus_, std::abs(phrase.bonus));
      can_lose_ |= phrase.bonus > 0;
    }
    if (weights.is_closed()) largest_bonus_ = HUGE_VAL;
  }

  int classes() const { return int(spellings_.size()); }
  double largest_bonus() const { return largest_bonus_; }

  Context start() const { return {lm_.start(), 0, hot_words_.start()}; }

  // Returns the change in the estimate, which is -inf if the label is not allowed.
  double advance(Context& from, int label, Context& to) const {
    lm_.prepare(from.lm, label);
    to = from;
    lm_.advance(to.lm, label);
    for (const char byte : spellings_[label]) to.rewards += hot_words_.read(to.phrase, byte);
    return estimate(to) - estimate(from);
  }

  double lm_estimate(const Context& context) const { return lm_.estimate(context.lm); }
  double estimate(const Context& context) const {
    return lm_.estimate(context.lm) + context.rewards + hot_words_.credit(context.phrase);
  }

  Final finish(Context context) const {
    const LmFinal lm = lm_.finish(context.lm);
    const double rewards = context.rewards + hot_words_.read(context.phrase, kBoundary);
    return {lm.score + rewards, lm.score, lm.charge};
  }

  // The part of the estimate that is lost if what has begun cannot be completed. A search must
  // keep the prefix that is best without it, unless nothing can ever be lost.
  double at_stake(const Context& context) const {
    return lm_.is_whole(context.lm) ? hot_words_.credit(context.phrase) : HUGE_VAL;
  }
  bool can_lose() const { return can_lose_; }

  uint64_t future(const Context& context) const {
    return ngram::scramble(ngram::scramble(lm_.future(context.lm)) + context.phrase + 1);
  }

  Ceilings ceilings(const Context& context) const {
    Ceilings own = lm_.ceilings(context.lm);
    const double hot = hot_words_.steepest(context.phrase);
    own.within_word += hot;
    own.ending_word += hot;
    own.astray += kHasLevels ? hot : -hot_words_.credit(context.phrase);
    if (!kHasLevels) own.next_bytes |= hot_words_.next_bytes(context.phrase);
    return own;
  }

  const Lm& lm() const { return lm_; }
  const LabelBound& bound(int label) const { return bounds_[label]; }
  double highest_gain() const { return highest_gain_; }

 private:
  Lm lm_;
  HotWords hot_words_;
  std::vector<std::string> spellings_;
  std::vector<LabelBound> bounds_;
  double highest_gain_ = 0, largest_bonus_;
  bool can_lose_;
};

using AnyScorer = std::variant<Scorer<NoLm>, Scorer<WordLm>, Scorer<SegmentingLm>, Scorer<TokenLm>>;

}  // namespace xb
