// The n-gram model's Python functions.
#include "bindings.h"

#include "arpa.h"

namespace xb::ngram {
namespace {

using SharedModel = std::shared_ptr<const Model>;

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

// Takes a function that gives the file's next bytes, and empty ones at its end. A fault in the
// file is returned, so that it cannot be mistaken for an exception from that function.
PyObject* read_arpa(PyObject* next_bytes) {
  ArpaReader reader;
  try {
    for (Py_ssize_t size = -1; size;) {
      const Reference chunk(PyObject_CallNoArgs(next_bytes));
      char* text;
      if (!chunk || PyBytes_AsStringAndSize(chunk.get(), &text, &size) < 0) return nullptr;
      const WithoutGil released;
      reader.feed({text, size_t(size)});
    }
    Model model = without_gil([&] { return reader.finish(); });
    return wrap(std::make_unique<SharedModel>(std::make_shared<const Model>(std::move(model))));
  } catch (const BadModel& fault) {
    // A quotation may have been cut inside a character.
    PyObject* const message =
        PyUnicode_DecodeUTF8(fault.message.data(), fault.message.size(), "ignore");
    return Py_BuildValue("nN", Py_ssize_t(fault.line ? fault.line : reader.line()), message);
  }
}

PyObject* order(PyObject* handle) { return PyLong_FromLong(model_of(handle)->order()); }

PyObject* unigrams(PyObject* handle) {
  const SharedModel model = model_of(handle);
  std::string lines;
  std::vector<float> scores;
  for (WordId word = 0; word < model->vocabulary().size(); ++word) {
    lines.append(model->is_special(word) ? "" : model->vocabulary()[word]).push_back('\n');
    scores.push_back(model->unigram(word));
  }
  const char* const bytes = reinterpret_cast<const char*>(scores.data());
  return Py_BuildValue("NN", PyUnicode_DecodeUTF8(lines.data(), lines.size(), nullptr),
                       PyBytes_FromStringAndSize(bytes, scores.size() * sizeof(float)));
}

PyObject* score(PyObject* arguments) {
  PyObject *handle, *spellings;
  if (!PyArg_ParseTuple(arguments, "OO!", &handle, &PyTuple_Type, &spellings)) return nullptr;
  const SharedModel model = model_of(handle);
  Scored scored = {0, model->start()};
  return list_of(PyTuple_Size(spellings), [&](size_t i) -> PyObject* {
    Py_ssize_t size;
    const char* const text = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(spellings, i), &size);
    if (!text) return nullptr;
    scored = model->score(scored.next, model->word_or_unknown({text, size_t(size)}));
    return PyFloat_FromDouble(scored.log_probability);
  });
}

}  // namespace

SharedModel model_of(PyObject* handle) { return unwrap<SharedModel>(handle); }

}  // namespace xb::ngram

namespace xb {

PyMethodDef ngram_methods[] = {
    {"read_arpa", raising<ngram::read_arpa>, METH_O, "A model's handle, or (line, fault)."},
    {"ngram_order", raising<ngram::order>, METH_O, "The length of a model's longest n-grams."},
    {"ngram_unigrams", raising<ngram::unigrams>, METH_O, "A model's words, and their scores."},
    {"ngram_score", raising<ngram::score>, METH_VARARGS, "Each word's log-probability after <s>."},
    {}};

}  // namespace xb
