// The beam search's Python functions.
#include "_kernels/text/bindings.h"

#include <atomic>
#include <mutex>
#include <numeric>
#include <tuple>

#include "search.h"

namespace xb {
namespace {

// Threads may share it. Only its spare search changes, and only under the GIL.
struct Decoder {
  int beam, nbest;
  double prune;
  std::shared_ptr<const AnyScorer> scorer;
  std::vector<std::string> spellings;  // for the n-best to have different texts, or none

  // The last call's search. For a short utterance, allocating one is much of the work.
  struct Spare {
    std::tuple<const InstructionSet*, int, int> fits;  // the kernels, the blank and the classes
    std::unique_ptr<Search> search;
  };
  static constexpr int kWidestSpare = 256;
  mutable Spare spare;

  SearchOptions options(int blank, ptrdiff_t classes) const {
    require(blank >= 0 && blank < classes && classes <= 1 << 29, "blank is out of range");
    const auto fits = [&](const auto& each) { return each.classes() == classes; };
    require((!scorer || std::visit(fits, *scorer)) &&
                (spellings.empty() || ptrdiff_t(spellings.size()) == classes),
            "there must be a token for each class");
    const std::string* const texts = spellings.empty() ? nullptr : spellings.data();
    return {beam, nbest, blank, int(classes), prune, scorer.get(), texts};
  }
};

// A stream keeps its decoder alive, whatever becomes of the decoder's handle.
using SharedDecoder = std::shared_ptr<const Decoder>;

struct Stream {
  SharedDecoder decoder;
  int classes;
  std::mutex mutex;                // taken only without the GIL
  std::unique_ptr<Search> search;  // null once it has run out of memory
  int64_t frame_count = 0;

  template <class Work>
  auto locked(Work work) {
    const WithoutGil released;
    const std::lock_guard<std::mutex> lock(mutex);
    if (!search) throw std::bad_alloc();
    try {
      return work();
    } catch (const std::bad_alloc&) {
      search.reset();
      throw;
    }
  }
};

PyObject* make_decoder(PyObject* arguments) {
  auto decoder = std::make_shared<Decoder>();
  PyObject *scorer, *spellings;
  if (!PyArg_ParseTuple(arguments, "iidOO", &decoder->beam, &decoder->nbest, &decoder->prune,
                        &scorer, &spellings)) {
    return nullptr;
  }
  require(decoder->beam >= 1 && decoder->beam <= SearchOptions::kWidestBeam,
          "beam is out of range");
  require(decoder->nbest >= 1 && decoder->prune >= 0, "nbest or prune is out of range");
  decoder->scorer = scorer_of(scorer);
  decoder->spellings = read_texts(spellings);
  return wrap(std::make_unique<SharedDecoder>(std::move(decoder)));
}

struct Result {
  Found found;
  std::vector<Span> spans;
};

// An utterance gets no results if one of its frames has no softmax. The first worker uses `spare`,
// which may be null.
std::vector<std::vector<Result>> search_batch(const Batch& batch, const SearchOptions& options,
                                              const InstructionSet& kernels, int count,
                                              std::unique_ptr<Search>& spare) {
  const std::vector<Utterance>& all = batch.utterances;
  // The longest start first, so that the threads end together.
  std::vector<size_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return all[a].frames > all[b].frames; });
  double nanoseconds = 0;
  for (const Utterance& each : all)
    nanoseconds += each.frames * (each.classes + 20.0 * options.beam);
  constexpr double kWorthAThread = 25000;
  const int workers = int(std::clamp(nanoseconds / kWorthAThread, 1.0, 1.0 * batch.threads.count));

  std::vector<std::vector<Result>> results(all.size());
  std::vector<std::unique_ptr<Search>> searches(std::min<size_t>(workers, all.size()));
  std::atomic<bool> out_of_memory{false};
  run_tasks(batch.threads, workers, all.size(), [&](size_t rank, int worker) {
    if (out_of_memory) return;
    const Utterance& utterance = all[order[rank]];
    try {
      std::unique_ptr<Search>& search = worker ? searches[worker] : spare;
      if (search) search->restart();
      else search = Search::make(options, kernels);
      const Chunk frames = {utterance.logits, utterance.logits_stride, utterance.frames,
                            batch.number_bytes == 4};
      if (!search->advance(frames)) return;
      for (const Found& found : search->best(count)) {
        results[order[rank]].push_back({found, search->spans().read(found.spans)});
      }
    } catch (const std::exception&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
  return results;
}

PyObject* beam_search(PyObject* arguments) {
  Settings settings = {};
  PyObject *handle, *logits_object, *frame_counts;
  int blank, count;
  if (!PyArg_ParseTuple(arguments, "sipOOOii", &settings.build, &settings.threads,
                        &settings.shares_openmp, &handle, &logits_object, &frame_counts, &blank,
                        &count)) {
    return nullptr;
  }
  require(count >= 1, "count is out of range");
  const Array logits(logits_object, "logits", 'f', 3);
  const Batch batch = read_frames(settings, logits, frame_counts);
  const Decoder& decoder = *unwrap<SharedDecoder>(handle);
  const SearchOptions options = decoder.options(blank, logits.size(2));
  const InstructionSet& kernels = instruction_set(settings.build);
  Decoder::Spare own = {{&kernels, blank, options.classes}, nullptr};
  if (decoder.spare.fits == own.fits) own.search = std::move(decoder.spare.search);
  const std::vector<std::vector<Result>> results =
      without_gil([&] { return search_batch(batch, options, kernels, count, own.search); });
  if (decoder.beam <= Decoder::kWidestSpare) decoder.spare = std::move(own);
  return list_of(results.size(), [&](size_t b) {
    return list_of(results[b].size(), [&](size_t rank) {
      const auto& [found, spans] = results[b][rank];
      return Py_BuildValue("dddN", found.score, found.ctc_score, found.lm_score, packed(spans));
    });
  });
}

PyObject* start_stream(PyObject* arguments) {
  const char* build;
  PyObject* handle;
  int blank, classes;
  if (!PyArg_ParseTuple(arguments, "sOii", &build, &handle, &blank, &classes)) return nullptr;
  auto stream = std::make_unique<Stream>();
  stream->decoder = unwrap<SharedDecoder>(handle);
  stream->classes = classes;
  stream->search = Search::make(stream->decoder->options(blank, classes), instruction_set(build));
  return wrap(std::move(stream));
}

PyObject* feed_stream(PyObject* arguments) {
  PyObject *handle, *logits_object;
  int count;
  if (!PyArg_ParseTuple(arguments, "OOi", &handle, &logits_object, &count)) return nullptr;
  Stream& stream = unwrap<Stream>(handle);
  const Array logits(logits_object, "logits", 'f', 2);
  const bool single = logits.item_bytes() == 4;
  logits.expect(single ? 4 : 8, {logits.size(0), stream.classes});
  require(count >= 1, "count is out of range");
  const std::vector<Found> found = stream.locked([&] {
    require(logits.size(0) < INT32_MAX - stream.frame_count, "the stream is too long");
    stream.frame_count += logits.size(0);
    const Chunk frames = {logits.bytes(), logits.stride(0), int(logits.size(0)), single};
    require(stream.search->advance(frames), "a frame has no softmax");
    return stream.search->best(count);
  });
  return list_of(found.size(), [&](size_t rank) {
    const Found& own = found[rank];
    return Py_BuildValue("dddi", own.score, own.ctc_score, own.lm_score, own.spans);
  });
}

PyObject* stream_spans(PyObject* arguments) {
  PyObject* handle;
  int number;
  if (!PyArg_ParseTuple(arguments, "Oi", &handle, &number)) return nullptr;
  Stream& stream = unwrap<Stream>(handle);
  return packed(stream.locked([&] {
    require(stream.search->spans().is_kept(number), "there are no such spans");
    return stream.search->spans().read(number);
  }));
}

}  // namespace

PyMethodDef beam_search_methods[] = {
    {"make_decoder", raising<make_decoder>, METH_VARARGS, "A handle for the search's settings."},
    {"beam_search", raising<beam_search>, METH_VARARGS,
     "For each utterance, its best (score, ctc_score, lm_score, spans)."},
    {"start_stream", raising<start_stream>, METH_VARARGS, "A handle for a search in progress."},
    {"feed_stream", raising<feed_stream>, METH_VARARGS,
     "Advance, and give the best (score, ctc_score, lm_score, number of the spans)."},
    {"stream_spans", raising<stream_spans>, METH_VARARGS, "The spans that have this number."},
    {}};

}  // namespace xb
