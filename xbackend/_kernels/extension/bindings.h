// What the operations' Python functions share. Include it first, as Python.h requires.
// They trust no argument: whatever Python passes, every access stays in bounds.
#pragma once

#include "_native/cpu/arrays.h"

#include <string>
#include <vector>

#include "batch.h"

namespace xb {

// The names of the builds that this processor runs, the fastest first, with spaces between.
std::string build_names();

// The kernels of the build of that name.
const InstructionSet& instruction_set(const char* build);

// The arguments that every function on a batch starts with.
struct Settings {
  const char* build;
  int threads, shares_openmp;
  Py_ssize_t memory_limit;
};

// Utterances with their frames, and as yet no labels.
Batch read_frames(const Settings& settings, const Array& logits, PyObject* frame_counts);
Batch frames_of(const Settings& settings, const Array& logits, const int32_t* frame_counts);

// Returns the copy that the utterances point to: once the GIL is released, the array could change.
std::vector<int32_t> read_labels(Batch& batch, PyObject* labels, PyObject* label_counts, int blank);

class WithoutGil {
  PyThreadState* const state_ = PyEval_SaveThread();

 public:
  // At shutdown Python ends a daemon thread here, by an unwinding that noexcept would abort.
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }
};

// `loss` and `align` differ only in their last arguments. This reads the others, and calls
// compute(batch, logits, losses).
template <class Compute, class... Last>
PyObject* run_on_batch(PyObject* arguments, const char* format, Compute compute, Last*... last) {
  Settings settings;
  PyObject *logits_object, *frame_counts, *label_counts, *labels, *losses_object;
  int blank;
  if (!PyArg_ParseTuple(arguments, (std::string("sipnOOOOiO") + format).c_str(), &settings.build,
                        &settings.threads, &settings.shares_openmp, &settings.memory_limit,
                        &logits_object, &frame_counts, &label_counts, &labels, &blank,
                        &losses_object, last...)) {
    return nullptr;
  }
  const Array logits(logits_object, "logits", 'f', 3), losses(losses_object, "losses", 'f', 1);
  Batch batch = read_frames(settings, logits, frame_counts);
  const std::vector<int32_t> targets = read_labels(batch, labels, label_counts, blank);
  compute(batch, logits, losses.output<double>({logits.size(0)}));
  return Py_BuildValue("");
}

// Turns what a function throws into a Python exception.
template <PyObject* (*kFunction)(PyObject*)>
PyObject* raising(PyObject*, PyObject* arguments) {
  try {
    return kFunction(arguments);
  } catch (const BadArgument& error) {
    PyErr_SetString(PyExc_ValueError, error.message.c_str());
  } catch (const NeedsMemory& error) {
    if (PyObject* const bytes = PyLong_FromSize_t(error.bytes)) {
      PyErr_SetObject(PyExc_MemoryError, bytes);
      Py_DECREF(bytes);
    }
  } catch (const std::exception&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

}  // namespace xb
