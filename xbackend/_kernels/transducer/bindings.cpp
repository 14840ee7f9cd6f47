// The transducer's Python functions, which spread its three steps over threads.
#include "_kernels/extension/objects.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>

#include "frontier.h"

namespace xb::transducer {
namespace {

template <class T>
std::vector<T> copy_of(PyObject* object, const char* name, char kind, ptrdiff_t size = -1) {
  const Array array(object, name, kind, 1);
  const T* const first = array.input<T>({size < 0 ? array.size(0) : size});
  return {first, first + array.size(0)};
}

// The first argument of each function, checked. It holds copies, since without the GIL an array of
// indices could change.
struct Problem {
  explicit Problem(PyObject* tuple) {
    const char* build;
    int shares_openmp;
    PyObject *fields, *plan, *records_object;
    if (!PyArg_ParseTuple(tuple, "sipSOO", &build, &threads.count, &shares_openmp, &fields, &plan,
                          &records_object)) {
      PyErr_Clear();
      throw BadArgument{"the problem has the wrong form"};
    }
    threads.shares_openmp = shares_openmp;
    require(threads.count >= 1 && PyBytes_Size(fields) == sizeof options, "the options are wrong");
    std::memcpy(&options, PyBytes_AsString(fields), sizeof options);
    const auto within = [](long long x, long long low, long long high) {
      return low <= x && x <= high;
    };
    require(
        within(options.duration_count, 0, kMostDurations) && within(options.tokens, 1, 1 << 29) &&
            within(options.blank, 0, options.tokens - 1) &&
            within(options.padded_frames, 0, 1 << 29) && within(options.padded_states, 1, 1 << 29),
        "a size is out of range");
    for (int d = 0; d < options.duration_count; ++d) {
      require(within(options.durations[d], 0, kLongestDuration), "a duration is out of range");
    }

    const Array array(records_object, "records", 'f', 4);
    number_bytes = array.item_bytes();
    const std::initializer_list<ptrdiff_t> shape = {options.batch, options.padded_frames,
                                                    options.padded_states,
                                                    kDurations + options.duration_count};
    records = number_bytes == 4 ? reinterpret_cast<char*>(array.output<float>(shape))
                                : reinterpret_cast<char*>(array.output<double>(shape));
    const InstructionSet& kernels = instruction_set(build);
    kernel = &(number_bytes == 4 ? kernels.float32 : kernels.float64).transducer;

    plan_ = copy_of<int32_t>(plan, "plan", 'i', options.batch * (2 + options.padded_states));
    for (ptrdiff_t b = 0; b < options.batch; ++b) {
      require(within(frames(b), 0, options.padded_frames) &&
                  within(labels(b), 0, options.padded_states - 1),
              "a length is out of range");
      for (int u = 0; u < options.padded_states; ++u) {
        require(within(target(b)[u], -1, options.tokens - 1), "a label is out of range");
      }
    }
  }

  int frames(ptrdiff_t b) const { return plan_[b]; }
  int labels(ptrdiff_t b) const { return plan_[options.batch + b]; }
  const int32_t* target(ptrdiff_t b) const {
    return &plan_[2 * options.batch + b * options.padded_states];
  }
  ptrdiff_t classes() const { return options.tokens + options.duration_count; }
  ptrdiff_t utterance_cells() const { return options.padded_frames * options.padded_states; }
  ptrdiff_t record_bytes() const { return (kDurations + options.duration_count) * number_bytes; }
  char* record(ptrdiff_t cell) const { return records + cell * record_bytes(); }

  Options options;
  Threads threads;
  const Kernel* kernel;
  char* records;
  int number_bytes;

 private:
  std::vector<int32_t> plan_;
};

// Logits of shape (B, T, U + 1, V), or (N, V) for a list of cells.
class Rows {
 public:
  Rows(const Problem& problem, PyObject* logits, PyObject* cells)
      : problem_(problem),
        is_listed_(cells != Py_None),
        logits_(logits, "logits", 'f', is_listed_ ? 2 : 4) {
    const Options& options = problem.options;
    count = options.batch * problem.utterance_cells();
    if (is_listed_) {
      cells_ = copy_of<int64_t>(cells, "cells", 'i');
      for (const int64_t cell : cells_)
        require(cell >= 0 && cell < count, "a cell is out of range");
      count = cells_.size();
      logits_.expect(problem.number_bytes, {count, problem.classes()});
    } else {
      logits_.expect(problem.number_bytes, {options.batch, options.padded_frames,
                                            options.padded_states, problem.classes()});
    }
  }

  // Calls visit(run, its first row, utterance, worker) for all rows, in runs along the labels.
  template <class Visit>
  void along_labels(Visit visit) const {
    const ptrdiff_t states = problem_.options.padded_states,
                    frames = problem_.options.padded_frames;
    const ptrdiff_t size = std::max<ptrdiff_t>(1, 65536 / problem_.classes());
    run_tasks(problem_.threads, workers(), (count + size - 1) / size, [&](size_t task, int worker) {
      const ptrdiff_t end = std::min<ptrdiff_t>((task + 1) * size, count);
      for (ptrdiff_t row = task * size, length; row < end; row += length) {
        const ptrdiff_t cell = is_listed_ ? cells_[row] : row;
        const ptrdiff_t b = cell / states / frames, t = cell / states % frames, u = cell % states;
        const ptrdiff_t most = std::min(states - u, end - row);
        for (length = is_listed_ ? 1 : most;
             length < most && cells_[row + length] == cell + length;)
          ++length;
        Run run = start_at(row, b, t, u, length);
        run.logits_stride = logits_.stride(is_listed_ ? 0 : 2);
        run.records_stride = problem_.record_bytes();
        run.label_stride = 1;
        visit(run, row, b, worker);
      }
    });
  }

  // The same in runs along the frames, which have one label each, and without the padding.
  template <class Visit>
  void along_frames(Visit visit) const {
    if (is_listed_) return along_labels(visit);
    const ptrdiff_t parts = (problem_.options.padded_frames + kFramesInARun - 1) / kFramesInARun;
    run_tasks(problem_.threads, workers(), problem_.options.batch * parts,
              [&](size_t task, int worker) {
                const ptrdiff_t b = task / parts, t = task % parts * kFramesInARun;
                for (int u = 0; t < problem_.frames(b) && u <= problem_.labels(b); ++u) {
                  Run run = start_at(0, b, t, u, std::min(kFramesInARun, problem_.frames(b) - t));
                  run.logits_stride = logits_.stride(1);
                  run.records_stride = problem_.options.padded_states * problem_.record_bytes();
                  visit(run, 0, b, worker);
                }
              });
  }

  int workers() const {
    return workers_for(count * (20 + 0.5 * problem_.classes()), problem_.threads);
  }

  ptrdiff_t count;

 private:
  static constexpr ptrdiff_t kFramesInARun = 48;

  Run start_at(ptrdiff_t row, ptrdiff_t b, ptrdiff_t t, ptrdiff_t u, ptrdiff_t length) const {
    const ptrdiff_t offset =
        is_listed_ ? row * logits_.stride(0)
                   : b * logits_.stride(0) + t * logits_.stride(1) + u * logits_.stride(2);
    const ptrdiff_t cell = b * problem_.utterance_cells() + t * problem_.options.padded_states + u;
    return {logits_.bytes() + offset,
            problem_.record(cell),
            problem_.target(b) + u,
            0,
            0,
            0,
            int(length)};
  }

  const Problem& problem_;
  const bool is_listed_;
  const Array logits_;
  std::vector<int64_t> cells_;
};

PyObject* reduce(PyObject* arguments) {
  PyObject *tuple, *logits, *cells;
  if (!PyArg_ParseTuple(arguments, "O!OO", &PyTuple_Type, &tuple, &logits, &cells)) return nullptr;
  const Problem problem(tuple);
  const Rows rows(problem, logits, cells);
  std::vector<std::vector<double>> hidden(rows.workers(),
                                          std::vector<double>(problem.options.tokens));
  without_gil([&] {
    rows.along_frames([&](const Run& run, ptrdiff_t, ptrdiff_t, int worker) {
      problem.kernel->reduce(problem.options, run, hidden[worker].data());
    });
  });
  return Py_BuildValue("");
}

PyObject* expand(PyObject* arguments) {
  PyObject *tuple, *logits, *cells, *scales_object, *gradient_object;
  if (!PyArg_ParseTuple(arguments, "O!OOOO", &PyTuple_Type, &tuple, &logits, &cells, &scales_object,
                        &gradient_object)) {
    return nullptr;
  }
  const Problem problem(tuple);
  const Rows rows(problem, logits, cells);
  const auto scales = copy_of<double>(scales_object, "scales", 'f', problem.options.batch);
  const Array gradient(gradient_object, "gradient", 'f', 2);
  const std::initializer_list<ptrdiff_t> shape = {rows.count, problem.classes()};
  char* const start = problem.number_bytes == 4
                          ? reinterpret_cast<char*>(gradient.output<float>(shape))
                          : reinterpret_cast<char*>(gradient.output<double>(shape));
  without_gil([&] {
    rows.along_labels([&](const Run& run, ptrdiff_t first, ptrdiff_t b, int) {
      char* const to = start + first * problem.classes() * problem.number_bytes;
      problem.kernel->expand(problem.options, run, scales[b], to);
    });
  });
  return Py_BuildValue("");
}

// Calls finish(utterance, loss) after each lattice. The largest start first.
template <class Finish>
void run_lattices(const Problem& problem, size_t limit, bool wants_gradient, Finish finish) {
  std::vector<ptrdiff_t> order(problem.options.batch);
  std::iota(order.begin(), order.end(), 0);
  const auto cells = [&](ptrdiff_t b) { return problem.frames(b) * (problem.labels(b) + 1.0); };
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return cells(a) > cells(b); });
  const LatticeKernel& kernel =
      problem.options.duration_count ? problem.kernel->tdt : problem.kernel->rnnt;
  size_t bytes = 0;
  double nanoseconds = 0;
  for (const ptrdiff_t b : order) {
    const size_t doubles =
        kernel.workspace_doubles(problem.options, problem.frames(b), problem.labels(b));
    bytes = std::max(bytes, (doubles * sizeof(double) + kAlignment - 1) / kAlignment * kAlignment);
    nanoseconds += 20 * cells(b);
  }
  const int workers =
      int(std::min<size_t>(workers_for(nanoseconds, problem.threads), order.size()));
  const Workspace workspace(bytes * workers, limit);
  std::atomic<bool> out_of_memory{false};
  run_tasks(problem.threads, workers, order.size(), [&](size_t rank, int worker) {
    const ptrdiff_t b = order[rank];
    double* const own = reinterpret_cast<double*>(workspace.part(worker * bytes, bytes));
    char* const records = problem.record(b * problem.utterance_cells());
    try {
      finish(b, !problem.frames(b) ? 0
                                   : kernel.run(problem.options, problem.frames(b),
                                                problem.labels(b), records, own, wants_gradient));
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

PyObject* lattice(PyObject* arguments) {
  PyObject *tuple, *losses_object;
  Py_ssize_t limit;
  int wants_gradient;
  if (!PyArg_ParseTuple(arguments, "nO!Op", &limit, &PyTuple_Type, &tuple, &losses_object,
                        &wants_gradient)) {
    return nullptr;
  }
  const Problem problem(tuple);
  const Array array(losses_object, "losses", 'f', 1);
  double* const losses = array.output<double>({problem.options.batch});
  without_gil([&] {
    run_lattices(problem, limit, wants_gradient,
                 [&](ptrdiff_t b, double loss) { losses[b] = loss; });
  });
  return Py_BuildValue("");
}

PyObject* frontier(PyObject* arguments) {
  PyObject* tuple;
  Py_ssize_t limit;
  if (!PyArg_ParseTuple(arguments, "nO!", &limit, &PyTuple_Type, &tuple)) return nullptr;
  const Problem problem(tuple);
  std::vector<std::vector<int64_t>> wanted(problem.options.batch);
  std::vector<int64_t> cells;
  without_gil([&] {
    run_lattices(problem, limit, false, [&](ptrdiff_t b, double loss) {
      const auto extend = [&](auto* records) {
        extend_frontier(problem.options, problem.frames(b), problem.labels(b), records, loss,
                        wanted[b]);
      };
      char* const records = problem.record(b * problem.utterance_cells());
      if (problem.number_bytes == 4) extend(reinterpret_cast<float*>(records));
      else extend(reinterpret_cast<double*>(records));
    });
    for (ptrdiff_t b = 0; b < problem.options.batch; ++b) {
      for (const int64_t cell : wanted[b]) cells.push_back(b * problem.utterance_cells() + cell);
    }
  });
  return PyByteArray_FromStringAndSize(reinterpret_cast<char*>(cells.data()), cells.size() * 8);
}

PyObject* mask(PyObject* arguments) {
  PyObject *tuple, *cells_object, *mask_object;
  unsigned long long seed;
  int least;
  double kept;
  if (!PyArg_ParseTuple(arguments, "O!OKidO", &PyTuple_Type, &tuple, &cells_object, &seed, &least,
                        &kept, &mask_object)) {
    return nullptr;
  }
  const Problem problem(tuple);
  const auto cells = copy_of<int64_t>(cells_object, "cells", 'i');
  const Array rows(mask_object, "mask", 'f', 2);
  rows.expect(problem.number_bytes, {ptrdiff_t(cells.size())});
  rows.expect_writable();
  require(rows.size(1) <= 1 << 29, "the mask is too wide");
  without_gil([&] {
    const int workers = workers_for(0.3 * cells.size() * rows.size(1), problem.threads);
    run_tasks(problem.threads, workers, workers, [&](size_t part, int) {
      for (size_t i = part * cells.size() / workers; i < (part + 1) * cells.size() / workers; ++i) {
        problem.kernel->mask(seed, cells[i], least, kept, int(rows.size(1)),
                             rows.bytes() + i * rows.stride(0));
      }
    });
  });
  return Py_BuildValue("");
}

template <class R>
void add_rows_of(const Array& table, const std::vector<int64_t>& rows, const Array& values) {
  const ptrdiff_t width = table.size(1);
  R* const to = table.output<R>({});
  const R* const from = values.input<R>({ptrdiff_t(rows.size()), width});
  const WithoutGil released;
  for (size_t i = 0; i < rows.size(); ++i) {
    R* const sum = to + rows[i] * width;
    std::transform(sum, sum + width, from + i * width, sum, std::plus<>());
  }
}

PyObject* add_rows(PyObject* arguments) {
  PyObject *table_object, *rows_object, *values_object;
  if (!PyArg_ParseTuple(arguments, "OOO", &table_object, &rows_object, &values_object))
    return nullptr;
  const Array table(table_object, "table", 'f', 2), values(values_object, "values", 'f', 2);
  const auto rows = copy_of<int64_t>(rows_object, "rows", 'i');
  for (const int64_t row : rows) require(row >= 0 && row < table.size(0), "a row is out of range");
  (table.item_bytes() == 4 ? add_rows_of<float> : add_rows_of<double>)(table, rows, values);
  return Py_BuildValue("");
}

}  // namespace
}  // namespace xb::transducer

namespace xb {

PyMethodDef transducer_methods[] = {
    {"transducer_reduce", raising<transducer::reduce>, METH_VARARGS, "Rows of logits to records."},
    {"transducer_lattice", raising<transducer::lattice>, METH_VARARGS, "Records to losses."},
    {"transducer_expand", raising<transducer::expand>, METH_VARARGS, "Records to gradients."},
    {"transducer_frontier", raising<transducer::frontier>, METH_VARARGS, "The next cells needed."},
    {"transducer_mask", raising<transducer::mask>, METH_VARARGS, "The cells' dropout."},
    {"add_rows", raising<transducer::add_rows>, METH_VARARGS, "table[rows] += values, in order."},
    {}};

}  // namespace xb
