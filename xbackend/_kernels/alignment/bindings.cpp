// The alignment's Python function.
#include "_kernels/extension/bindings.h"

namespace xb {
namespace {

PyObject* align(PyObject* arguments) {
  PyObject* outputs[2];
  const auto compute = [&](Batch& batch, const Array& logits, double* losses) {
    const Array states(outputs[0], "states", 'i', 2), scores(outputs[1], "scores", 'f', 2);
    int32_t* const path = states.output<int32_t>({logits.size(0), logits.size(1)});
    double* const log_probabilities = scores.output<double>({logits.size(0), logits.size(1)});
    const WithoutGil released;
    compute_alignments(batch, losses, path, log_probabilities);
  };
  return run_on_batch(arguments, "OO", compute, outputs, outputs + 1);
}

}  // namespace

PyMethodDef alignment_methods[] = {{"align", raising<align>, METH_VARARGS, "Fill the best paths."},
                                   {}};

}  // namespace xb
