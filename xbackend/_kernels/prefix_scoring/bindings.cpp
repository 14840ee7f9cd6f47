// The prefix scorer's Python functions. A scorer and each of its prefixes live in capsules.
#include "_kernels/extension/objects.h"

#include "_kernels/extension/plain_problem.h"
#include "scorer.h"

namespace xb {
namespace {

PyObject* wrap_all(std::vector<std::unique_ptr<Prefix>> prefixes) {
  return list_of(prefixes.size(), [&](size_t i) { return wrap(std::move(prefixes[i])); });
}

// A tuple cannot change, so it keeps the prefixes alive while the GIL is released.
std::vector<Prefix*> read_prefixes(const PrefixScorer& scorer, PyObject* tuple) {
  require(PyTuple_Check(tuple), "the prefixes are no tuple");
  std::vector<Prefix*> prefixes(PyTuple_Size(tuple));
  for (size_t i = 0; i < prefixes.size(); ++i) {
    prefixes[i] = &unwrap<Prefix>(PyTuple_GetItem(tuple, i));
    require(prefixes[i]->scorer == scorer.id, "a prefix is another scorer's");
  }
  return prefixes;
}

std::vector<int32_t> read_classes(const PrefixScorer& scorer, const int64_t* given, size_t count) {
  std::vector<int32_t> classes(count);
  for (size_t i = 0; i < count; ++i) {
    const int64_t each = given[i];
    require(each >= 0 && each < scorer.options.classes, "a class is out of range");
    classes[i] = int32_t(each);
  }
  return classes;
}

Threads read_threads(int count, int shares_openmp) {
  require(count >= 1, "threads is out of range");
  return {count, bool(shares_openmp)};
}

PyObject* create(PyObject* arguments) {
  const char* build;
  int bytes, utterances, classes, blank, eos, normalize, increments, by_class, silent;
  double floor;
  if (!PyArg_ParseTuple(arguments, "siiiiippppd", &build, &bytes, &utterances, &classes, &blank,
                        &eos, &normalize, &increments, &by_class, &silent, &floor)) {
    return nullptr;
  }
  const InstructionSet& kernels = instruction_set(build);
  require(bytes == 4 || bytes == 8, "logits must be float32 or float64");
  require(utterances >= 0 && classes <= kLongestAxis, "logits has the wrong shape");
  require(blank >= 0 && blank < classes && eos >= 0 && eos < classes, "a class is out of range");
  require(floor < 0, "the floor is out of range");
  const PrefixOptions options = {classes,          blank,          eos,          bool(normalize),
                                 bool(increments), bool(by_class), bool(silent), floor};
  const Kernels& typed = bytes == 4 ? kernels.float32 : kernels.float64;
  return wrap(std::make_unique<PrefixScorer>(typed.prefix, bytes, utterances, options));
}

PyObject* extend(PyObject* arguments) {
  Settings settings = {"portable"};  // the scorer has its own kernels
  PyObject *handle, *logits_object, *frame_counts;
  if (!PyArg_ParseTuple(arguments, "OipOO", &handle, &settings.threads, &settings.shares_openmp,
                        &logits_object, &frame_counts)) {
    return nullptr;
  }
  PrefixScorer& scorer = unwrap<PrefixScorer>(handle);
  const Array logits(logits_object, "logits", 'f', 3);
  logits.expect(int(scorer.number_bytes),
                {ptrdiff_t(scorer.utterances()), logits.size(1), scorer.options.classes});
  const Batch batch = read_frames(settings, logits, frame_counts);
  return PyBool_FromLong(without_gil([&] { return scorer.extend(batch); }));
}

PyObject* start(PyObject* arguments) {
  PyObject* handle;
  if (!PyArg_ParseTuple(arguments, "O", &handle)) return nullptr;
  PrefixScorer& scorer = unwrap<PrefixScorer>(handle);
  return wrap_all(without_gil([&] { return scorer.start(); }));
}

PyObject* advance(PyObject* arguments) {
  PyObject *handle, *tuple, *labels_object;
  int count, shares_openmp;
  if (!PyArg_ParseTuple(arguments, "OipOO", &handle, &count, &shares_openmp, &tuple,
                        &labels_object)) {
    return nullptr;
  }
  PrefixScorer& scorer = unwrap<PrefixScorer>(handle);
  const Threads threads = read_threads(count, shares_openmp);
  const std::vector<Prefix*> parents = read_prefixes(scorer, tuple);
  const Array given(labels_object, "labels", 'i', 1);
  const std::vector<int32_t> labels =
      read_classes(scorer, given.input<int64_t>({ptrdiff_t(parents.size())}), parents.size());
  return wrap_all(without_gil([&] { return scorer.advance(threads, parents, labels); }));
}

PyObject* score(PyObject* arguments) {
  PyObject *handle, *tuple, *candidates_object, *scores_object;
  int count, shares_openmp;
  if (!PyArg_ParseTuple(arguments, "OipOOO", &handle, &count, &shares_openmp, &tuple,
                        &candidates_object, &scores_object)) {
    return nullptr;
  }
  PrefixScorer& scorer = unwrap<PrefixScorer>(handle);
  const Threads threads = read_threads(count, shares_openmp);
  const std::vector<Prefix*> prefixes = read_prefixes(scorer, tuple);
  const ptrdiff_t rows = prefixes.size(), classes = scorer.options.classes;
  ptrdiff_t width = classes;
  std::vector<int32_t> candidates;
  if (candidates_object != Py_None) {
    const Array given(candidates_object, "candidates", 'i', 2);
    width = given.size(1);
    require(width <= kLongestAxis, "candidates has the wrong shape");
    candidates = read_classes(scorer, given.input<int64_t>({rows, width}), rows * width);
    candidates.reserve(1);  // null would stand for all classes
  }
  const Array scores(scores_object, "scores", 'f', 2);
  const std::initializer_list<ptrdiff_t> shape = {rows, scorer.options.by_class ? classes : width};
  void* const output = scorer.number_bytes == 4 ? static_cast<void*>(scores.output<float>(shape))
                                                : scores.output<double>(shape);
  without_gil([&] {
    scorer.score(threads, prefixes, candidates.data(), int(width), static_cast<char*>(output));
  });
  return Py_BuildValue("");
}

}  // namespace

PyMethodDef prefix_scoring_methods[] = {
    {"prefix_scorer", raising<create>, METH_VARARGS, "A scorer that has no frames yet."},
    {"prefix_extend", raising<extend>, METH_VARARGS, "Add frames, if each of them has a softmax."},
    {"prefix_start", raising<start>, METH_VARARGS, "Each utterance's empty prefix."},
    {"prefix_advance", raising<advance>, METH_VARARGS, "Each prefix with one more label."},
    {"prefix_score", raising<score>, METH_VARARGS, "Fill the scores of each prefix's next labels."},
    {}};

}  // namespace xb
