// A model of words, in a script that has spaces.
//
// A word's score is known only at its end, which is too late to steer a narrow beam. So in the
// estimate an unfinished word counts as the likeliest unigram that it could become, and an unknown
// word is charged for its spelling.
#pragma once

#include <utility>

#include "lm.h"

namespace xb {

// A model's words as a vocabulary's tokens spell them. It holds no weight, so searches share it.
struct Lexicon {
  struct Entry {
    float best;          // the highest unigram log-probability of a word that starts so
    ngram::WordId word;  // kAbsent if none ends here
  };

  // `words` has a spelling for each of the model's words, which is empty for one to leave out.
  Lexicon(std::shared_ptr<const ngram::Model> model_, std::vector<std::string> tokens_,
          const std::vector<std::string_view>& words)
      : model(std::move(model_)), tokens(std::move(tokens_)) {
    for (ngram::WordId word = 0; word < words.size(); ++word) {
      if (words[word].empty()) continue;
      const Trie::Node node = trie.insert(words[word]);
      entries.resize(trie.size(), kNoWord);
      if (model->unigram(word) > entries[node].best) entries[node] = {model->unigram(word), word};
    }
    for (Trie::Node node = trie.size() - 1; node != Trie::kRoot; --node) {
      float& best = entries[trie.parent(node)].best;
      best = std::max(best, entries[node].best);
    }
  }

  static constexpr Entry kNoWord = {-HUGE_VALF, ngram::kAbsent};

  std::shared_ptr<const ngram::Model> model;
  std::vector<std::string> tokens;
  Trie trie;
  std::vector<Entry> entries = {kNoWord};  // for each node
};

class WordLm {
 public:
  struct State {
    double settled;               // the score of the finished words
    double lookahead;             // the estimate for the unfinished word
    uint32_t unknown_characters;  // in all words that neither the model nor the hot words have
    uint32_t known_characters;    // in the unfinished word, while it could become one of those
    Trie::Node word, hot_word;    // the unfinished word in each; the root if there is none
    ngram::State history;
    ngram::Scored ending;  // of the unfinished word if it ended here, once has_ending is set
    bool has_ending;
  };

  // A hot word that the model lacks scores as <unk>, but its spelling is not in doubt.
  WordLm(std::shared_ptr<const Lexicon> lexicon, const std::vector<std::string_view>& hot_words,
         LmWeights weights)
      : lexicon_(std::move(lexicon)), model_(lexicon_->model.get()), weights_(weights) {
    for (const std::string_view spelling : hot_words) {
      Trie::Node node = Trie::kRoot;
      for (const char byte : spelling) node = step(lexicon_->trie, node, byte);
      if (in_model(node)) continue;
      node = hot_words_.insert(spelling);
      ends_hot_word_.resize(hot_words_.size());
      ends_hot_word_[node] = true;
    }
    const float unknown = model_->unigram(model_->unknown());
    unknown_lookahead_ = weights.of_unknown(unknown) + weights.word_bonus;
    hot_lookahead_ = std::max(unknown_lookahead_, weights.weighted(unknown) + weights.word_bonus);
    first_lookahead_ = std::max({0.0, hot_lookahead_, lookahead_at(Trie::kRoot)});
  }

  const LmWeights& weights() const { return weights_; }
  const std::string& spelling(int label) const { return lexicon_->tokens[label]; }

  State start() const {
    State state = {};
    state.history = model_->start();
    return state;
  }

  void prepare(State& from, int label) const {
    if (spelling(label)[0] == kBoundary && !from.has_ending && has_begun(from)) look_up(from);
  }

  void advance(State& state, int label) const {
    for (const char byte : spelling(label)) {
      if (byte == kBoundary) end_word(state);
      else spell(state, byte, starts_character(byte));
    }
  }

  LmFinal finish(State state) const {
    end_word(state);
    const ngram::Scored end = model_->score(state.history, model_->sentence_end());
    return {state.settled + weights_.weighted(end.log_probability),
            charge(state.unknown_characters)};
  }

  double estimate(const State& state) const {
    return state.settled + state.lookahead - charge(state.unknown_characters);
  }

  bool is_whole(const State& state) const {
    return !weights_.is_closed() || !has_begun(state) || is_known(state);
  }

  uint64_t future(const State& state) const {
    const uint64_t word = ngram::scramble(uint64_t(state.word) << 32 | state.hot_word);
    return ngram::scramble(word + (uint64_t(state.history) << 32 | state.known_characters)) +
           hash_of_score(state.lookahead);
  }

  Ceilings ceilings(const State& state) const {
    const bool begun = has_begun(state);
    const double leaving = lookahead_outside(state) - state.lookahead;
    return {begun ? 0 : first_lookahead_, begun ? weights_.word_bonus - state.lookahead : 0,
            leaving - charge(state.known_characters),
            next_bytes(lexicon_->trie, state.word) | next_bytes(hot_words_, state.hot_word)};
  }

  LabelBound bound(int label) const {
    const bool ends_word = spelling(label).find(kBoundary) != std::string::npos;
    // The ceiling covers the word that was unfinished.
    const size_t words = ends_word ? count_words(spelling(label)) : 0;
    return {first_byte_of(spelling(label)), ends_word, words * std::max(0.0, weights_.word_bonus)};
  }

  // The steps within a label.

  static bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }
  static bool has_begun(const State& state) { return state.word != Trie::kRoot; }
  static bool is_astray(const State& state) { return (state.word & state.hot_word) == kOutside; }
  bool is_known(const State& state) const { return in_model(state.word) || is_hot(state); }

  void end_word(State& state) const {
    if (!has_begun(state)) return;
    if (!state.has_ending) look_up(state);
    const float log_probability = state.ending.log_probability;
    double score = weights_.weighted(log_probability);
    if (!in_model(state.word)) {
      score = std::max(weights_.of_unknown(log_probability), is_hot(state) ? score : -HUGE_VAL);
      if (!is_hot(state)) state.unknown_characters += state.known_characters;
    }
    state.settled += score + weights_.word_bonus;
    state.history = state.ending.next;
    state.known_characters = 0;
    state.word = state.hot_word = Trie::kRoot;
    state.lookahead = 0;
    state.has_ending = false;
  }

  // `is_charged` says whether the byte counts as a character, should the word be unknown.
  void spell(State& state, char byte, bool is_charged) const {
    state.has_ending = false;
    if (!is_astray(state)) {
      const double outside = lookahead_outside(state);
      state.word = step(lexicon_->trie, state.word, byte);
      state.hot_word = step(hot_words_, state.hot_word, byte);
      if (!is_astray(state)) {
        state.lookahead = std::max(state.word == kOutside ? -HUGE_VAL : lookahead_at(state.word),
                                   state.hot_word == kOutside ? -HUGE_VAL : hot_lookahead_);
        state.known_characters += is_charged;
        return;
      }
      state.lookahead = outside;
      state.unknown_characters += std::exchange(state.known_characters, 0);
    }
    state.unknown_characters += is_charged;
  }

 private:
  static constexpr Trie::Node kOutside = ~Trie::Node(0);  // a spelling that a trie does not have

  // <unk> stands for every unknown word, so any one spelling is far less likely than it. The
  // estimate charges this many nats for each of its characters, times lm_weight.
  static constexpr double kUnknownCharacter = 1.5;

  static Trie::Node step(const Trie& trie, Trie::Node node, char byte) {
    const Trie::Node child = node == kOutside ? Trie::kRoot : trie.child(node, byte);
    return child ? child : kOutside;
  }

  static uint64_t next_bytes(const Trie& trie, Trie::Node node) {
    return node == kOutside ? 0 : trie.next_bytes(node);
  }

  bool in_model(Trie::Node word) const {
    return word != kOutside && lexicon_->entries[word].word != ngram::kAbsent;
  }

  bool is_hot(const State& state) const {
    return state.hot_word != kOutside && ends_hot_word_[state.hot_word];
  }

  double charge(uint32_t characters) const {
    return weights_.lm_weight * kUnknownCharacter * characters;
  }

  double lookahead_at(Trie::Node word) const {
    return weights_.weighted(lexicon_->entries[word].best) + weights_.word_bonus;
  }

  // Leaving the lexicon never raises the estimate for a word that has begun.
  double lookahead_outside(const State& state) const {
    return std::min(has_begun(state) ? state.lookahead : HUGE_VAL, unknown_lookahead_);
  }

  void look_up(State& state) const {
    const auto word = in_model(state.word) ? lexicon_->entries[state.word].word : model_->unknown();
    state.ending = model_->score(state.history, word);
    state.has_ending = true;
  }

  std::shared_ptr<const Lexicon> lexicon_;
  const ngram::Model* model_;
  LmWeights weights_;
  Trie hot_words_;
  std::vector<char> ends_hot_word_ = {false};
  double unknown_lookahead_, hot_lookahead_, first_lookahead_;
};

}  // namespace xb
