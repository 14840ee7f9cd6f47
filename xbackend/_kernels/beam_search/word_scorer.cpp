#include "word_scorer.h"

namespace xb {

WordScorer::WordScorer(std::vector<std::string> spellings,
                       std::shared_ptr<const ngram::Model> model,
                       const std::vector<std::string>& phrases, WordWeights weights)
    : model_(std::move(model)), weights_(weights), hot_words_(phrases, weights.hotword_bonus) {
  if (model_) build_lexicon(spellings, phrases);
  else weights_.lm_weight = weights_.word_bonus = 0;
  for (std::string& spelling : spellings) {
    const bool ends_word = spelling.find(kBoundary) != spelling.npos;
    // The ceiling covers the first byte, and the word that was unfinished.
    double gain = spelling.empty() ? 0 : (spelling.size() - 1) * hot_words_.steepest();
    const auto count_word = [&](size_t, size_t) { gain += std::max(0.0, weights_.word_bonus); };
    if (ends_word) for_each_word(spelling, count_word);
    highest_gain_ = std::max(highest_gain_, gain);
    const uint64_t first_byte = ends_word || spelling.empty() ? 0 : Trie::bit_of(spelling[0]);
    tokens_.push_back({std::move(spelling), first_byte, ends_word, gain});
  }
}

void WordScorer::build_lexicon(const std::vector<std::string>& spellings,
                               const std::vector<std::string>& phrases) {
  const ngram::Vocabulary& vocabulary = model_->vocabulary();
  entries_ = {{model_->unigram(model_->unknown()), ngram::kAbsent}};
  Speller speller(spellings);
  for (ngram::WordId word = 0; word < vocabulary.size(); ++word) {
    const std::string_view spelling = vocabulary[word];
    if (!model_->is_special(word) && speller.can_spell(spelling)) add_to_lexicon(spelling, word);
  }
  // A hot word that the model lacks scores as <unk>, but its spelling is not in doubt.
  for (const std::string_view phrase : phrases) {
    for_each_word(phrase, [&](size_t start, size_t end) {
      const std::string_view spelling = phrase.substr(start, end - start);
      if (vocabulary.find(spelling) == ngram::kAbsent) add_to_lexicon(spelling, model_->unknown());
    });
  }
  for (Trie::Node node = lexicon_.size() - 1; node != Trie::kRoot; --node) {
    float& best = entries_[lexicon_.parent(node)].best;
    best = std::max(best, entries_[node].best);
  }
  unknown_lookahead_ = weighted(model_->unigram(model_->unknown())) + weights_.word_bonus;
  first_lookahead_ = weighted(entries_[Trie::kRoot].best) + weights_.word_bonus;
}

void WordScorer::add_to_lexicon(std::string_view spelling, ngram::WordId word) {
  const Trie::Node node = lexicon_.insert(spelling);
  entries_.resize(lexicon_.size(), {-HUGE_VALF, ngram::kAbsent});
  entries_[node] = {model_->unigram(word), word};
}

WordScorer::Context WordScorer::start() const {
  Context context = {};
  context.phrase = hot_words_.start();
  if (model_) context.history = model_->start();
  return context;
}

WordScorer::Final WordScorer::finish(Context context) const {
  end_word(context);
  if (!model_) return {context.settled, 0};
  const ngram::Scored end = model_->score(context.history, model_->sentence_end());
  return {context.settled + weighted(end.log_probability), charge(context.unknown_characters)};
}

double spellable_share(const std::vector<std::string>& spellings, const ngram::Model& model) {
  Speller speller(spellings);
  double spellable = 0, all = 0;
  for (ngram::WordId word = 0; word < model.vocabulary().size(); ++word) {
    if (model.is_special(word)) continue;
    const double probability = std::exp(std::clamp<double>(model.unigram(word), -600, 0));
    all += probability;
    if (speller.can_spell(model.vocabulary()[word])) spellable += probability;
  }
  return all ? spellable / all : 0;
}

}  // namespace xb
