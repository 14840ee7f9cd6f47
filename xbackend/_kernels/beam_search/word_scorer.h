// What a language model and hot words add to the score of a label sequence:
//
//   lm_weight * log P(words, </s>) + word_bonus * words + hotword_bonus * matches.
//
// That is known only at the ends of words, which is too late to steer a narrow beam. So the search
// ranks by an estimate, in which an unfinished word counts as the likeliest unigram that it could
// become, and an unknown word is charged for its spelling. The estimate decides what survives, and
// is never part of a final score.
#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "_kernels/ngram/model.h"
#include "hot_words.h"

namespace xb {

struct WordWeights {
  double lm_weight, word_bonus, hotword_bonus;
};

// It never changes, so threads may share it.
class WordScorer {
 public:
  // All that the score of a continuation depends on.
  struct Context {
    double settled;               // the score of the finished words and phrases
    double lookahead;             // the estimate for the unfinished word
    uint32_t unknown_characters;  // in all words that the lexicon does not have
    uint32_t known_characters;    // in the unfinished word, while it is in the lexicon
    HotWords::State phrase;
    Trie::Node word;  // the unfinished word in the lexicon; the root if there is none
    ngram::State history;
    ngram::Scored ending;  // of the unfinished word if it ended here, once has_ending is set
    bool has_ending;

    // Contexts that agree in these add the same to any continuation.
    auto future() const { return std::array{known_characters, phrase, word, history}; }
  };

  // `model` may be null. There is a spelling for each class.
  WordScorer(std::vector<std::string> spellings, std::shared_ptr<const ngram::Model> model,
             const std::vector<std::string>& phrases, WordWeights weights);

  int classes() const { return int(tokens_.size()); }
  double largest_bonus() const {
    return std::max(std::abs(weights_.word_bonus), std::abs(weights_.hotword_bonus));
  }

  Context start() const;

  // Returns the change in the estimate. `from` keeps the model's answer for the next call.
  double advance(Context& from, int label, Context& to) const {
    const Token& token = tokens_[label];
    if (token.ends_word && !from.has_ending && token.spelling[0] == kBoundary) look_up(from);
    to = from;
    for (const char byte : token.spelling) {
      if (byte == kBoundary) end_word(to);
      else spell(to, byte);
    }
    return estimate(to) - estimate(from);
  }

  // If the utterance ends here: the exact score, and the estimate's charge for unknown words.
  struct Final {
    double score, charge;
  };
  Final finish(Context context) const;

  // Bounds on what `advance` returns, which are much quicker than calling it. A label adds at most
  // its gain to the ceiling for its kind. Within a word, one whose first byte is not among
  // `next_bytes` leaves the lexicon and the hot words, and adds nothing to `astray`.
  struct Ceilings {
    double within_word, ending_word, astray;
    uint64_t next_bytes;
  };
  struct Token {
    std::string spelling;
    uint64_t first_byte;  // as a set; 0 if `astray` does not apply
    bool ends_word;
    double gain;  // 0 or more
  };

  const Token& token(int label) const { return tokens_[label]; }
  double highest_gain() const { return highest_gain_; }

  Ceilings ceilings(const Context& context) const {
    const double hot = hot_words_.steepest(context.phrase);
    const bool begun = context.word != Trie::kRoot;
    const double leaving = lookahead_outside(context) - context.lookahead;
    const uint64_t in_lexicon = context.word == kOutside ? 0 : lexicon_.next_bytes(context.word);
    return {begun ? hot : hot + std::max(0.0, first_lookahead_),
            begun ? hot + weights_.word_bonus - context.lookahead : hot,
            leaving - charge(context.known_characters) - hot_words_.credit(context.phrase),
            in_lexicon | hot_words_.next_bytes(context.phrase)};
  }

 private:
  static constexpr Trie::Node kOutside = ~Trie::Node(0);  // a word that the lexicon does not have

  // <unk> stands for every unknown word, so any one spelling is far less likely than it. The
  // estimate charges this many nats for each of its characters, times lm_weight.
  static constexpr double kUnknownCharacter = 1.5;

  struct Entry {
    float best;          // the highest unigram log-probability of a word that starts so
    ngram::WordId word;  // kAbsent if none ends here
  };

  double estimate(const Context& context) const {
    return context.settled + context.lookahead + hot_words_.credit(context.phrase) -
           charge(context.unknown_characters);
  }

  double charge(uint32_t characters) const {
    return weights_.lm_weight * kUnknownCharacter * characters;
  }

  // Leaving the lexicon never raises the estimate for a word that has begun.
  double lookahead_outside(const Context& context) const {
    return std::min(context.word == Trie::kRoot ? HUGE_VAL : context.lookahead, unknown_lookahead_);
  }

  bool is_known(Trie::Node word) const {
    return word != kOutside && entries_[word].word != ngram::kAbsent;
  }

  double weighted(float log_probability) const {
    // The floor keeps a model's "impossible" from rounding away the CTC score that it is added to.
    return weights_.lm_weight * std::clamp(log_probability, -1e4f, 1e4f);
  }

  void look_up(Context& context) const {
    if (!model_ || context.word == Trie::kRoot) return;
    const auto word = is_known(context.word) ? entries_[context.word].word : model_->unknown();
    context.ending = model_->score(context.history, word);
    context.has_ending = true;
  }

  void match(Context& context, char byte) const {
    context.phrase = hot_words_.after(context.phrase, byte);
    context.settled += hot_words_.reward(context.phrase);
  }

  void end_word(Context& context) const {
    if (context.word == Trie::kRoot) return;
    match(context, kBoundary);
    if (model_) {
      if (!context.has_ending) look_up(context);
      context.settled += weighted(context.ending.log_probability) + weights_.word_bonus;
      context.history = context.ending.next;
      if (!is_known(context.word)) context.unknown_characters += context.known_characters;
    }
    context.known_characters = 0;
    context.word = Trie::kRoot;
    context.lookahead = 0;
    context.has_ending = false;
  }

  void spell(Context& context, char byte) const {
    match(context, byte);
    const bool starts_character = (byte & 0xc0) != 0x80;
    context.has_ending = false;
    if (context.word != kOutside) {
      if (const Trie::Node child = lexicon_.child(context.word, byte)) {
        context.word = child;
        context.lookahead = weighted(entries_[child].best) + weights_.word_bonus;
        context.known_characters += starts_character;
        return;
      }
      context.lookahead = lookahead_outside(context);
      context.word = kOutside;
      context.unknown_characters += std::exchange(context.known_characters, 0);
    }
    context.unknown_characters += starts_character;
  }

  void build_lexicon(const std::vector<std::string>& spellings,
                     const std::vector<std::string>& phrases);
  void add_to_lexicon(std::string_view spelling, ngram::WordId word);

  std::shared_ptr<const ngram::Model> model_;
  WordWeights weights_;  // the first two are 0 with no model
  HotWords hot_words_;
  std::vector<Token> tokens_;
  Trie lexicon_;
  std::vector<Entry> entries_;  // for each node of the lexicon
  double unknown_lookahead_ = 0, first_lookahead_ = 0, highest_gain_ = 0;
};

// The share of the model's unigram probability that is on words which the tokens can spell.
double spellable_share(const std::vector<std::string>& spellings, const ngram::Model& model);

}  // namespace xb
