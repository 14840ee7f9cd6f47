// The Python functions that make a scorer, and that tell what tokens can spell.
#include "bindings.h"

#include "_kernels/ngram/bindings.h"

namespace xb {
namespace {

using SharedScorer = std::shared_ptr<const AnyScorer>;

// A language model, as one vocabulary reads it. It has a table or a lexicon.
struct Reading {
  enum Ends { kAtSpaces, kBesideWideCharacters, kAnywhere };

  std::shared_ptr<const TokenTable> table;
  std::shared_ptr<const Lexicon> lexicon;
  Ends word_ends;

  size_t classes() const { return table ? table->tokens.size() : lexicon->tokens.size(); }
};

// Views of a bytes object's lines, each of which has its end.
std::vector<std::string_view> read_lines(PyObject* bytes) {
  require(PyBytes_Check(bytes), "lines must be bytes");
  std::string_view text(PyBytes_AsString(bytes), PyBytes_Size(bytes));
  std::vector<std::string_view> lines;
  for (size_t end; (end = text.find('\n')) != text.npos; text.remove_prefix(end + 1)) {
    lines.push_back(text.substr(0, end));
  }
  return lines;
}

PyObject* make_speller(PyObject* spellings) {
  return wrap(std::make_unique<Speller>(read_texts(spellings)));
}

PyObject* can_spell(PyObject* arguments) {
  PyObject *handle, *phrases;
  if (!PyArg_ParseTuple(arguments, "OO", &handle, &phrases)) return nullptr;
  Speller& speller = unwrap<Speller>(handle);
  std::string flags;
  for (const std::string_view phrase : read_lines(phrases)) {
    bool fits = true;
    for_each_word(phrase, [&](size_t start, size_t end) {
      fits &= speller.can_spell(phrase.substr(start, end - start));
    });
    flags.push_back(fits);
  }
  return PyBytes_FromStringAndSize(flags.data(), flags.size());
}

PyObject* read_as_words(PyObject* arguments) {
  PyObject *handle, *spellings, *lines;
  int word_ends;
  if (!PyArg_ParseTuple(arguments, "OOOi", &handle, &spellings, &lines, &word_ends)) return nullptr;
  const auto model = ngram::model_of(handle);
  const std::vector<std::string_view> words = read_lines(lines);
  require(words.size() == model->vocabulary().size(), "there must be a line for each word");
  require(word_ends >= 0 && word_ends <= Reading::kAnywhere, "word_ends is out of range");
  std::vector<std::string> tokens = read_texts(spellings);
  auto lexicon =
      without_gil([&] { return std::make_shared<Lexicon>(model, std::move(tokens), words); });
  return wrap(std::make_unique<Reading>(Reading{nullptr, lexicon, Reading::Ends(word_ends)}));
}

PyObject* read_as_tokens(PyObject* arguments) {
  PyObject *handle, *spellings_object, *names_object;
  if (!PyArg_ParseTuple(arguments, "OOO", &handle, &spellings_object, &names_object))
    return nullptr;
  const auto model = ngram::model_of(handle);
  const auto table = without_gil([&] { return std::make_shared<TokenTable>(model); });
  const std::vector<std::string> spellings = read_texts(spellings_object);
  const std::vector<std::string_view> names = read_lines(names_object);
  require(names.size() == spellings.size(), "there must be a line for each token");
  for (size_t label = 0; label < names.size(); ++label) {
    std::vector<ngram::WordId> words;
    for_each_word(names[label], [&](size_t start, size_t end) {
      words.push_back(model->word_or_unknown(names[label].substr(start, end - start)));
    });
    table->add(spellings[label], words);
  }
  return wrap(std::make_unique<Reading>(Reading{table, nullptr, {}}));
}

PyObject* make_scorer(PyObject* arguments) {
  PyObject *handle, *penalty, *spellings_object, *lines, *bonuses_object, *hot_words_object;
  LmWeights weights;
  if (!PyArg_ParseTuple(arguments, "OddOOOOO", &handle, &weights.lm_weight, &weights.word_bonus,
                        &penalty, &spellings_object, &lines, &bonuses_object, &hot_words_object)) {
    return nullptr;
  }
  if (penalty != Py_None) weights.unknown_penalty = PyFloat_AsDouble(penalty);
  if (PyErr_Occurred()) return nullptr;
  require(weights.lm_weight >= 0 && weights.lm_weight + std::abs(weights.word_bonus) < 1e30 &&
              weights.unknown_penalty.value_or(0) >= 0,
          "a weight is out of range");
  std::vector<std::string> spellings = read_texts(spellings_object);
  const std::vector<std::string_view> texts = read_lines(lines);
  const std::vector<std::string_view> hot_words = read_lines(hot_words_object);
  const Array bonuses_array(bonuses_object, "bonuses", 'f', 1);
  const double* const bonuses = bonuses_array.input<double>({ptrdiff_t(texts.size())});
  std::vector<HotWords::Phrase> phrases;
  for (size_t i = 0; i < texts.size(); ++i) {
    phrases.push_back({texts[i], bonuses[i]});
    require(!texts[i].empty() && std::abs(phrases[i].bonus) < 1e30, "a phrase is out of range");
  }
  const Reading* const reading = handle == Py_None ? nullptr : &unwrap<Reading>(handle);
  require(!reading || reading->classes() == spellings.size(), "the vocabularies differ");

  const auto with = [&](auto lm, LmWeights used) {
    return std::make_shared<const AnyScorer>(
        Scorer<decltype(lm)>(std::move(lm), used, std::move(spellings), phrases));
  };
  return wrap(std::make_unique<SharedScorer>(without_gil([&] {
    if (!reading) return with(NoLm(), {});
    if (reading->table) return with(TokenLm(reading->table, weights), weights);
    WordLm words(reading->lexicon, hot_words, weights);
    if (reading->word_ends == Reading::kAtSpaces) return with(std::move(words), weights);
    return with(SegmentingLm(std::move(words), reading->word_ends == Reading::kAnywhere), weights);
  })));
}

}  // namespace

SharedScorer scorer_of(PyObject* handle) {
  return handle == Py_None ? nullptr : unwrap<SharedScorer>(handle);
}

std::vector<std::string> read_texts(PyObject* tuple) {
  require(PyTuple_Check(tuple), "texts must come in a tuple");
  std::vector<std::string> texts(PyTuple_Size(tuple));
  for (size_t i = 0; i < texts.size(); ++i) {
    PyObject* const text = PyTuple_GetItem(tuple, i);
    require(PyBytes_Check(text), "a text must be bytes");
    texts[i].assign(PyBytes_AsString(text), PyBytes_Size(text));
  }
  return texts;
}

// `_SPAN` in hypothesis.py reads this layout.
PyObject* packed(const std::vector<Span>& spans) {
  static_assert(sizeof(Span) == 24 && offsetof(Span, label) == 8);
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(spans.data()),
                                   spans.size() * sizeof(Span));
}

PyMethodDef text_methods[] = {
    {"make_speller", raising<make_speller>, METH_O, "A handle for what some tokens can spell."},
    {"can_spell", raising<can_spell>, METH_VARARGS, "A flag for each line."},
    {"read_as_words", raising<read_as_words>, METH_VARARGS, "A handle for a model's reading."},
    {"read_as_tokens", raising<read_as_tokens>, METH_VARARGS, "A handle for a model's reading."},
    {"make_scorer", raising<make_scorer>, METH_VARARGS, "A handle for a reading and hot words."},
    {}};

}  // namespace xb
