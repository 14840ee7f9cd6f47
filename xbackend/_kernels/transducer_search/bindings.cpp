// The transducer search's Python functions. They keep the GIL, since each does little.
#include "_kernels/text/bindings.h"

#include "search.h"

namespace xb::transducer {
namespace {

struct Running {
  std::unique_ptr<Search> search;
  const InstructionSet* kernels;
  ptrdiff_t classes;
  std::vector<int> frames;   // of each utterance so far
  ptrdiff_t unanswered = 0;  // The search cannot go on until it has those logits.

  void check(int utterance) const {
    require(utterance >= 0 && size_t(utterance) < frames.size(), "there is no such utterance");
  }
};

PyObject* start(PyObject* arguments) {
  const char* build;
  PyObject *scorer, *durations_object;
  SearchOptions options;
  int utterances;
  if (!PyArg_ParseTuple(arguments, "sOOiiiidi", &build, &scorer, &durations_object, &options.beam,
                        &options.blank, &options.tokens, &options.max_symbols, &options.prune,
                        &utterances)) {
    return nullptr;
  }
  require(options.beam >= 1 && options.max_symbols >= 1 && options.prune >= 0 && utterances >= 0 &&
              options.blank >= 0 && options.blank < options.tokens && options.tokens <= 1 << 29,
          "an option is out of range");
  const Array durations(durations_object, "durations", 'i', 1);
  const int32_t* const first = durations.input<int32_t>({});
  options.durations.assign(first, first + durations.size(0));
  for (const int each : options.durations)
    require(each >= 0 && each <= kLongestDuration, "a duration is out of range");
  options.scorer = scorer_of(scorer);
  const auto fits = [&](const auto& each) { return each.classes() == options.tokens; };
  require(!options.scorer || std::visit(fits, *options.scorer),
          "there must be a token for each class");
  return wrap(std::make_unique<Running>(
      Running{Search::make(options, utterances), &instruction_set(build),
              options.tokens + durations.size(0), std::vector<int>(utterances)}));
}

PyObject* extend(PyObject* arguments) {
  PyObject* handle;
  int utterance, count;
  long long first;
  if (!PyArg_ParseTuple(arguments, "OiLi", &handle, &utterance, &first, &count)) return nullptr;
  Running& running = unwrap<Running>(handle);
  running.check(utterance);
  require(first >= 0 && first < 1LL << 62 && count >= 0 &&
              count < (1 << 30) - running.frames[utterance],
          "the stream is too long");
  running.frames[utterance] += count;
  running.search->extend(utterance, first, count);
  return Py_BuildValue("");
}

// The tables' capacity, the number of predictions, and five arrays end to end: the predictions'
// parents, labels and rows, and the joins' frames and rows.
PyObject* ask(PyObject* handle) {
  Running& running = unwrap<Running>(handle);
  require(!running.unanswered, "the last joins have no answer");
  running.unanswered = -1;  // It stays so if there is too little memory.
  const Joins& joins = running.search->ask();
  const Predictions& predictions = running.search->predictions;
  std::vector<int64_t> all;
  for (const auto* part : {&predictions.wanted.parents, &predictions.wanted.labels,
                           &predictions.wanted.rows, &joins.frames, &joins.rows}) {
    all.insert(all.end(), part->begin(), part->end());
  }
  running.unanswered = joins.rows.size();
  return Py_BuildValue(
      "LnN", static_cast<long long>(predictions.capacity()),
      Py_ssize_t(predictions.wanted.rows.size()),
      PyByteArray_FromStringAndSize(reinterpret_cast<char*>(all.data()), all.size() * 8));
}

// The first row that has no softmax, or None.
PyObject* answer(PyObject* arguments) {
  PyObject *handle, *logits_object;
  if (!PyArg_ParseTuple(arguments, "OO", &handle, &logits_object)) return nullptr;
  Running& running = unwrap<Running>(handle);
  const Array logits(logits_object, "logits", 'f', 2);
  const bool single = logits.item_bytes() == 4;
  logits.expect(single ? 4 : 8, {running.unanswered, running.classes});
  const FrameKernel& kernel = (single ? running.kernels->float32 : running.kernels->float64).frame;
  for (ptrdiff_t row = 0; row < running.unanswered; ++row) {
    if (!running.search->answer(row, kernel, logits.bytes() + row * logits.stride(0), single))
      return PyLong_FromSsize_t(row);
  }
  running.unanswered = 0;
  return Py_BuildValue("");
}

PyObject* best(PyObject* arguments) {
  PyObject* handle;
  int utterance, count;
  if (!PyArg_ParseTuple(arguments, "Oii", &handle, &utterance, &count)) return nullptr;
  Running& running = unwrap<Running>(handle);
  running.check(utterance);
  require(count >= 1, "count is out of range");
  const std::vector<Found> found = running.search->best(utterance, count);
  return list_of(found.size(), [&](size_t rank) {
    const Found& own = found[rank];
    return Py_BuildValue("dddi", own.score, own.own_score, own.lm_score, own.spans);
  });
}

PyObject* spans(PyObject* arguments) {
  PyObject* handle;
  int utterance, frames, number;
  if (!PyArg_ParseTuple(arguments, "Oiii", &handle, &utterance, &frames, &number)) return nullptr;
  const Running& running = unwrap<Running>(handle);
  running.check(utterance);
  require(running.search->spans(utterance).is_kept(number), "there are no such spans");
  std::vector<Span> spans = running.search->spans(utterance).read(number);
  for (Span& span : spans) {  // A last label's duration may overshoot.
    const int end = std::max(span.start + 1, std::min(span.end, frames));
    span.probability *= double(end - span.start) / (span.end - span.start);
    span.end = end;
  }
  return packed(spans);
}

}  // namespace
}  // namespace xb::transducer

namespace xb {

PyMethodDef transducer_search_methods[] = {
    {"search_start", raising<transducer::start>, METH_VARARGS, "A handle for a batch's search."},
    {"search_extend", raising<transducer::extend>, METH_VARARGS, "Give an utterance more frames."},
    {"search_ask", raising<transducer::ask>, METH_O, "What the networks must compute next."},
    {"search_answer", raising<transducer::answer>, METH_VARARGS, "Take the joiner's logits."},
    {"search_best", raising<transducer::best>, METH_VARARGS, "An utterance's best hypotheses."},
    {"search_spans", raising<transducer::spans>, METH_VARARGS, "The spans that have this number."},
    {}};

}  // namespace xb
