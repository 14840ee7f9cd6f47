// The loss's Python functions.
#include "_kernels/extension/bindings.h"

#include "_kernels/ctc/schedule.h"

#include <algorithm>
#include <cfloat>
#include <functional>
#include <numeric>
#include <optional>

#include "_kernels/extension/plain_problem.h"

namespace xb {
namespace {

void attach_gradient(Batch& batch, const Array& gradient, const Array& logits) {
  gradient.expect(logits.item_bytes(), {logits.size(0), logits.size(1), logits.size(2)});
  gradient.expect_writable();
  for (size_t b = 0; b < batch.utterances.size(); ++b) {
    batch.utterances[b].gradient = gradient.bytes() + ptrdiff_t(b) * gradient.stride(0);
    batch.utterances[b].gradient_stride = gradient.stride(1);
  }
}

// The bits of `mode_of`, in problem.py.
enum { kNormalize = 1, kPosteriors = 2, kFindsNormalized = 4, kByLength = 8, kZeroInfinity = 16 };

// The last arguments of `loss`, which it calls with the batch.
struct Request {
  PyObject* output;  // the gradient's array, or None
  double weight;
  int flags;

  void operator()(Batch& batch, const Array& logits, double* losses) const {
    std::optional<Array> gradient;
    if (output != Py_None) gradient.emplace(output, "gradient", 'f', 3);
    if (gradient) attach_gradient(batch, *gradient, logits);
    const auto divisor = [&](const Utterance& each) {
      return flags & kByLength ? std::max(each.label_count, 1) : 1;
    };
    for (Utterance& utterance : batch.utterances) {
      utterance.weight = flags & kPosteriors ? -1 : weight / divisor(utterance);
      utterance.normalize = flags & kNormalize;
      utterance.with_softmax = utterance.normalize && !(flags & kPosteriors);
    }
    const WithoutGil released;
    std::vector<double> added;
    if (flags & kFindsNormalized) added = normalize_where_normalized(batch);
    compute_losses(batch, losses);
    for (size_t b = 0; b < batch.utterances.size(); ++b) {
      double loss = losses[b] - (added.empty() ? 0 : added[b]);
      const double largest = batch.number_bytes == 4 ? FLT_MAX : DBL_MAX;
      if (flags & kZeroInfinity && loss > largest) {
        clear_gradient(batch.utterances[b], batch.number_bytes);
        loss = 0;
      }
      losses[b] = loss / divisor(batch.utterances[b]);
    }
  }
};

PyObject* loss(PyObject* arguments) {
  Request request;
  return run_on_batch(arguments, "Odi", std::cref(request), &request.output, &request.weight,
                      &request.flags);
}

template <class T>
PyObject* bytes_of(const std::vector<T>& numbers) {
  return PyByteArray_FromStringAndSize(reinterpret_cast<const char*>(numbers.data()),
                                       numbers.size() * sizeof(T));
}

// `plain_problem` and `loss` in one. It returns the weighted sum of the losses, rounded to the
// logits' dtype, and the bytes of the problem and of the losses. Anything unusual gets None.
PyObject* plain_loss(PyObject* arguments) {
  Settings settings;
  Dimensions sizes;
  Request request = {};
  PyObject *logits_object, *targets, *input_lengths, *target_lengths;
  if (!PyArg_ParseTuple(arguments, "s(ip)nOOOOnLOdi", &settings.build, &settings.threads,
                        &settings.shares_openmp, &settings.memory_limit, &logits_object, &targets,
                        &input_lengths, &target_lengths, &sizes.blank, &sizes.ignore_id,
                        &request.output, &request.weight, &request.flags)) {
    if (!PyErr_ExceptionMatches(PyExc_OverflowError)) return nullptr;
    PyErr_Clear();
    return Py_BuildValue("");
  }
  try {
    const Array logits(logits_object, "logits", 'f', 3);
    const ptrdiff_t count = sizes.batch = logits.size(0);
    sizes.frames = logits.size(1);
    sizes.classes = logits.size(2);
    require(sizes.blank >= 0 && sizes.blank < sizes.classes, "unusual blank");
    const auto packed = read_plain_problem(sizes, targets, input_lengths, target_lengths);
    Batch batch = frames_of(settings, logits, packed.data());
    const int32_t *label_count = packed.data() + count, *labels = label_count + count;
    for (Utterance& utterance : batch.utterances) {
      utterance.blank = int(sizes.blank);
      utterance.labels = labels;
      labels += utterance.label_count = *label_count++;
    }
    std::vector<double> losses(count);
    request(batch, logits, losses.data());
    const double total = std::accumulate(losses.begin(), losses.end(), 0.0) * request.weight;
    return Py_BuildValue("dNN", batch.number_bytes == 4 ? double(float(total)) : total,
                         bytes_of(packed), bytes_of(losses));
  } catch (const BadArgument&) {
  } catch (const NeedsMemory&) {
  }
  return Py_BuildValue("");
}

PyObject* scale(PyObject* arguments) {
  Settings settings = {};
  PyObject *output, *frame_counts, *factors_object;
  if (!PyArg_ParseTuple(arguments, "sipOOO", &settings.build, &settings.threads,
                        &settings.shares_openmp, &output, &frame_counts, &factors_object)) {
    return nullptr;
  }
  const Array gradient(output, "gradient", 'f', 3), factors(factors_object, "factors", 'f', 1);
  Batch batch = read_frames(settings, gradient, frame_counts);
  attach_gradient(batch, gradient, gradient);
  const double* factor = factors.input<double>({gradient.size(0)});
  for (Utterance& utterance : batch.utterances) utterance.weight = *factor++;
  {
    const WithoutGil released;
    scale_gradients(batch);
  }
  return Py_BuildValue("");
}

PyObject* plain_problem(PyObject* arguments) {
  Dimensions sizes;
  PyObject *targets, *input_lengths, *target_lengths;
  if (!PyArg_ParseTuple(arguments, "nnnnLOOO", &sizes.batch, &sizes.frames, &sizes.classes,
                        &sizes.blank, &sizes.ignore_id, &targets, &input_lengths,
                        &target_lengths)) {
    return nullptr;
  }
  try {
    return bytes_of(read_plain_problem(sizes, targets, input_lengths, target_lengths));
  } catch (const BadArgument&) {
    return Py_BuildValue("");
  }
}

}  // namespace

PyMethodDef loss_methods[] = {
    {"loss", raising<loss>, METH_VARARGS, "Fill the losses, and the gradient or posteriors."},
    {"scale", raising<scale>, METH_VARARGS, "Multiply each utterance's real frames by its factor."},
    {"plain_problem", raising<plain_problem>, METH_VARARGS,
     "Pack the usual arguments, or give None."},
    {"plain_loss", raising<plain_loss>, METH_VARARGS, "The loss of the usual arguments, or None."},
    {}};

}  // namespace xb
