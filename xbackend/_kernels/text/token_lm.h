// A model of tokens. Each label is scored as it comes, so the estimate is the exact score.
#pragma once

#include "lm.h"
#include "outlooks.h"

namespace xb {

// What a vocabulary's tokens are in a model. It holds no weight, so searches share it.
struct TokenTable {
  struct Token {
    // Its words in `words`: one as a rule, none if it is silent, several in a model of characters.
    uint32_t first, end;
    uint32_t begun[2];  // the words of the text that it begins, between words and inside one
    bool ends_inside[2];
  };

  explicit TokenTable(std::shared_ptr<const ngram::Model> model_)
      : model(std::move(model_)), outlooks(*model) {}

  void add(std::string_view spelling, const std::vector<ngram::WordId>& own) {
    const uint32_t first = uint32_t(words.size()), count = uint32_t(count_words(spelling));
    words.insert(words.end(), own.begin(), own.end());
    const bool continues = !spelling.empty() && spelling.front() != kBoundary;
    const bool inside = !spelling.empty() && spelling.back() != kBoundary;
    tokens.push_back({first,
                      uint32_t(words.size()),
                      {count, count - continues},
                      {inside, inside || spelling.empty()}});
  }

  std::shared_ptr<const ngram::Model> model;
  Outlooks outlooks;
  std::vector<Token> tokens;
  std::vector<ngram::WordId> words;
};

class TokenLm {
 public:
  struct State {
    double score;
    ngram::State history;
    bool is_inside;  // of a word of the text
  };

  TokenLm(std::shared_ptr<const TokenTable> table, LmWeights weights)
      : table_(std::move(table)), model_(table_->model.get()), weights_(weights) {}

  State start() const { return {0, model_->start(), false}; }

  void prepare(State&, int) const {}

  void advance(State& state, int label) const {
    const TokenTable::Token& token = table_->tokens[label];
    for (uint32_t i = token.first; i < token.end; ++i) {
      const ngram::WordId word = table_->words[i];
      const auto [log_probability, next] = model_->score(state.history, word);
      state.score += word == model_->unknown() ? weights_.of_unknown(log_probability)
                                               : weights_.weighted(log_probability);
      state.history = next;
    }
    state.score += weights_.word_bonus * token.begun[state.is_inside];
    state.is_inside = token.ends_inside[state.is_inside];
  }

  LmFinal finish(const State& state) const {
    const ngram::Scored end = model_->score(state.history, model_->sentence_end());
    return {state.score + weights_.weighted(end.log_probability), 0};
  }

  double estimate(const State& state) const { return state.score; }
  bool is_whole(const State&) const { return true; }
  uint64_t future(const State& state) const {
    return uint64_t(state.history) << 1 | state.is_inside;
  }

  Ceilings ceilings(const State& state) const {
    const Outlooks::Outlook outlook = table_->outlooks.of(state.history);
    const double ceiling = state.is_inside ? 0 : bonus();
    return {ceiling, ceiling, ceiling + weights_.weighted(outlook.backoff), outlook.others,
            table_->outlooks.levels(outlook)};
  }

  LabelBound bound(int label) const {
    const TokenTable::Token& token = table_->tokens[label];
    const ngram::WordId word = token.first < token.end ? table_->words[token.first] : 0;
    const bool has_level =
        token.first < token.end && !(word == model_->unknown() && weights_.unknown_penalty);
    const bool is_tight = has_level && token.end == token.first + 1 && weights_.word_bonus >= 0;
    return {has_level ? Outlooks::bit_of(word) : 0, false, token.begun[1] * bonus(), word,
            is_tight};
  }

  double of_level(int level) const { return weights_.weighted(-level / Outlooks::kLevelsInANat); }

 private:
  double bonus() const { return std::max(0.0, weights_.word_bonus); }

  std::shared_ptr<const TokenTable> table_;
  const ngram::Model* model_;
  LmWeights weights_;
};

}  // namespace xb
