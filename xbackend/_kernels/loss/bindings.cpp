// The loss's Python functions.
#include "_kernels/extension/bindings.h"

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

PyObject* loss(PyObject* arguments) {
  PyObject* output;
  double weight;
  int normalize, posteriors;
  const auto compute = [&](Batch& batch, const Array& logits, double* losses) {
    std::optional<Array> gradient;
    if (output != Py_None) gradient.emplace(output, "gradient", 'f', 3);
    if (gradient) attach_gradient(batch, *gradient, logits);
    for (Utterance& utterance : batch.utterances) {
      utterance.weight = posteriors ? -1 : weight;
      utterance.normalize = normalize;
      utterance.with_softmax = normalize && !posteriors;
    }
    const WithoutGil released;
    compute_losses(batch, losses);
  };
  return run_on_batch(arguments, "Odpp", compute, &output, &weight, &normalize, &posteriors);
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
    const auto packed = read_plain_problem(sizes, targets, input_lengths, target_lengths);
    return PyByteArray_FromStringAndSize(reinterpret_cast<const char*>(packed.data()),
                                         packed.size() * sizeof(int32_t));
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
    {}};

}  // namespace xb
