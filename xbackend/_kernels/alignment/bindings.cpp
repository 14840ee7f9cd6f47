// The alignment's Python function.
#include "_kernels/extension/bindings.h"

#include "_kernels/ctc/schedule.h"

#include <optional>

namespace xb {
namespace {

// `gaps` has the utterances' flags end to end, and `left_out` a row for each utterance.
void attach_gaps(Batch& batch, const Array& gaps, double penalty, const Array& left_out,
                 const Array& logits) {
  require(penalty >= 0, "the penalty is out of range");
  ptrdiff_t blanks = 0;
  for (const Utterance& utterance : batch.utterances) blanks += utterance.label_count + 1;
  const uint8_t* flags = gaps.input<uint8_t>({blanks});
  uint8_t* row = left_out.output<uint8_t>({logits.size(0), logits.size(1)});
  for (Utterance& utterance : batch.utterances) {
    utterance.gaps = flags;
    utterance.left_out = row;
    utterance.gap_penalty = penalty;
    flags += utterance.label_count + 1;
    row += utterance.padded_frames;
  }
}

PyObject* align(PyObject* arguments) {
  PyObject *outputs[3] = {nullptr, nullptr, Py_None}, *flags = nullptr;
  double penalty = 0;
  const auto compute = [&](Batch& batch, const Array& logits, double* losses) {
    const Array states(outputs[0], "states", 'i', 2), scores(outputs[1], "scores", 'f', 2);
    int32_t* const path = states.output<int32_t>({logits.size(0), logits.size(1)});
    double* const log_probabilities = scores.output<double>({logits.size(0), logits.size(1)});
    std::optional<Array> gaps, left_out;
    if (flags) {
      gaps.emplace(flags, "gaps", 'b', 1);
      left_out.emplace(outputs[2], "left_out", 'b', 2);
      attach_gaps(batch, *gaps, penalty, *left_out, logits);
    }
    const WithoutGil released;
    compute_alignments(batch, losses, path, log_probabilities);
  };
  return run_on_batch(arguments, "OO|OdO", compute, outputs, outputs + 1, &flags, &penalty,
                      outputs + 2);
}

}  // namespace

PyMethodDef alignment_methods[] = {{"align", raising<align>, METH_VARARGS, "Fill the best paths."},
                                   {}};

}  // namespace xb
