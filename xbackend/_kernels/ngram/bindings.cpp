// The n-gram model's Python functions.
#include "bindings.h"

#include "arpa.h"

namespace xb::ngram {
namespace {

using SharedModel = std::shared_ptr<const Model>;
constexpr const char* kHandleName = "xbackend.NgramModel";

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

PyObject* new_handle(Model model) {
  auto shared = std::make_unique<SharedModel>(std::make_shared<const Model>(std::move(model)));
  PyObject* const handle = PyCapsule_New(shared.get(), kHandleName, [](PyObject* dying) {
    delete static_cast<SharedModel*>(PyCapsule_GetPointer(dying, kHandleName));
  });
  if (handle) shared.release();
  return handle;
}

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
    const auto finish = [&] {
      const WithoutGil released;
      return reader.finish();
    };
    return new_handle(finish());
  } catch (const BadModel& fault) {
    // A quotation may have been cut inside a character.
    PyObject* const message =
        PyUnicode_DecodeUTF8(fault.message.data(), fault.message.size(), "ignore");
    return Py_BuildValue("nN", Py_ssize_t(fault.line ? fault.line : reader.line()), message);
  }
}

PyObject* order(PyObject* handle) { return PyLong_FromLong(model_of(handle)->order()); }

PyObject* words(PyObject* handle) {
  const SharedModel model = model_of(handle);
  std::string lines;
  for (WordId word = 0; word < model->vocabulary().size(); ++word) {
    if (!model->is_special(word)) lines.append(model->vocabulary()[word]).push_back('\n');
  }
  return PyUnicode_DecodeUTF8(lines.data(), lines.size(), nullptr);
}

PyObject* score(PyObject* arguments) {
  PyObject *handle, *spellings;
  if (!PyArg_ParseTuple(arguments, "OO!", &handle, &PyTuple_Type, &spellings)) return nullptr;
  const SharedModel model = model_of(handle);
  const Py_ssize_t count = PyTuple_Size(spellings);
  Reference scores(PyList_New(count));
  Scored scored = {0, model->start()};
  for (Py_ssize_t i = 0; scores && i < count; ++i) {
    Py_ssize_t size;
    const char* const text = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(spellings, i), &size);
    if (!text) return nullptr;
    scored = model->score(scored.next, model->word_or_unknown({text, size_t(size)}));
    PyObject* const number = PyFloat_FromDouble(scored.log_probability);
    if (!number) return nullptr;
    PyList_SetItem(scores.get(), i, number);
  }
  return scores.release();
}

}  // namespace

SharedModel model_of(PyObject* handle) {
  require(PyCapsule_IsValid(handle, kHandleName), "that is no n-gram model's handle");
  return *static_cast<SharedModel*>(PyCapsule_GetPointer(handle, kHandleName));
}

}  // namespace xb::ngram

namespace xb {

PyMethodDef ngram_methods[] = {
    {"read_arpa", raising<ngram::read_arpa>, METH_O, "A model's handle, or (line, fault)."},
    {"ngram_order", raising<ngram::order>, METH_O, "The length of a model's longest n-grams."},
    {"ngram_words", raising<ngram::words>, METH_O, "A model's ordinary words, one on each line."},
    {"ngram_score", raising<ngram::score>, METH_VARARGS, "Each word's log-probability after <s>."},
    {}};

}  // namespace xb
