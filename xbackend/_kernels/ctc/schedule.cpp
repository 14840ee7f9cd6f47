#include "schedule.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <numeric>

namespace xb {
namespace {

// Costs are in lattice cells, of which a core does a few per nanosecond. 25,000 pay for a thread.
int workers_for(double cost, const Batch& batch) {
  return int(std::clamp(cost / 25000, 1.0, double(batch.threads.count)));
}

double cost(const Utterance& utterance) {
  return double(utterance.frames) * (utterance.label_count + utterance.classes + 32.0);
}

// The costliest utterances start first, so that the threads end together.
struct Schedule {
  std::vector<size_t> order;
  double total_cost = 0;
  int workers;

  Schedule(const Batch& batch, std::vector<size_t> chosen) : order(std::move(chosen)) {
    const auto& all = batch.utterances;
    std::stable_sort(order.begin(), order.end(),
                     [&](size_t a, size_t b) { return cost(all[a]) > cost(all[b]); });
    for (const size_t index : order) total_cost += cost(all[index]);
    workers = workers_for(total_cost, batch);
  }
};

void clear_padding(const Utterance& utterance, size_t number_bytes) {
  if (!utterance.gradient) return;
  for (int t = utterance.frames; t < utterance.padded_frames; ++t) {
    std::memset(utterance.gradient + t * utterance.gradient_stride, 0,
                utterance.classes * number_bytes);
  }
}

// How many of the costliest utterances get two threads each: those that would keep the other
// threads waiting, and in a small batch those that do not divide among the threads.
size_t count_shared(const Batch& batch, const Schedule& schedule,
                    const std::vector<const LossKernel*>& kernels) {
  const size_t workers = schedule.workers, count = schedule.order.size();
  if (workers == 1) return 0;
  size_t shared = count < 4 * workers ? count % workers : 0;
  const auto costs = [&](size_t rank) { return cost(batch.utterances[schedule.order[rank]]); };
  while (shared < count && costs(shared) > 1.1 * schedule.total_cost / workers) ++shared;
  while (shared > 0 && (costs(shared - 1) == 0 || !kernels[shared - 1]->splits)) --shared;
  return shared;
}

// The digits for the logits of the blank and the labels, and for all that a gap may score.
template <class R>
Digits choose_digits(const Utterance& utterance, int factor_bits) {
  DigitSurvey survey;
  survey.see(utterance.gap_penalty);
  // The penalty is a double, whatever the logits are.
  const int precision = survey.saw_only_small() ? std::numeric_limits<R>::digits : 53;
  for (int t = 0; t < utterance.frames; ++t) {
    const R* const row = reinterpret_cast<const R*>(utterance.logits + t * utterance.logits_stride);
    survey.see(row[utterance.blank]);
    if (utterance.gaps) survey.see(*std::max_element(row, row + utterance.classes));
    if (utterance.classes < utterance.label_count) {  // then all of them are quicker to read
      for (int v = 0; v < utterance.classes; ++v) survey.see(row[v]);
    } else {
      for (int i = 0; i < utterance.label_count; ++i) survey.see(row[utterance.labels[i]]);
    }
  }
  return survey.choose(utterance.frames, precision, factor_bits);
}

// Calls run(schedule) for all utterances, and again with digits for those that stay unresolved.
// `extra_bits` is what the kernel's arithmetic adds to a logit's precision.
template <class Run>
void fast_then_wide(Batch& batch, const double* losses, int extra_bits, Run run) {
  std::vector<size_t> chosen(batch.utterances.size());
  std::iota(chosen.begin(), chosen.end(), 0);
  run(Schedule(batch, chosen));
  const auto is_resolved = [&](size_t index) { return losses[index] != kUnresolved; };
  chosen.erase(std::remove_if(chosen.begin(), chosen.end(), is_resolved), chosen.end());
  if (chosen.empty()) return;
  const Schedule schedule(batch, chosen);
  std::vector<Digits> digits(chosen.size());
  run_tasks(batch.threads, schedule.workers, chosen.size(), [&](size_t rank, int) {
    Utterance& utterance = batch.utterances[schedule.order[rank]];
    digits[rank] = batch.number_bytes == 4 ? choose_digits<float>(utterance, extra_bits)
                                           : choose_digits<double>(utterance, extra_bits);
    utterance.digits = &digits[rank];
  });
  run(schedule);
}

template <class Kernel>
const Kernel& narrowest(const Kernel* kernels, const Utterance& utterance) {
  while (utterance.digits && kernels->digits < utterance.digits->count) ++kernels;
  return *kernels;
}

// Gives each utterance the kernel that `choose` returns for it.
template <class Choose>
void run_losses(const Batch& batch, const Schedule& schedule, double* losses, Choose choose) {
  const size_t count = schedule.order.size();
  const auto utterance = [&](size_t i) -> auto& { return batch.utterances[schedule.order[i]]; };
  std::vector<const LossKernel*> kernels(count);
  for (size_t rank = 0; rank < count; ++rank) kernels[rank] = choose(utterance(rank));
  const auto kernel = [&](size_t i) -> auto& { return *kernels[i]; };
  const size_t shared = count_shared(batch, schedule, kernels);

  // Each shared utterance has a workspace of its own, and the others use their worker's.
  std::vector<size_t> starts(shared + 1);
  size_t worker_bytes = 0;
  for (size_t rank = 0; rank < count; ++rank) {
    const size_t bytes = utterance(rank).frames ? kernel(rank).workspace_bytes(utterance(rank)) : 0;
    if (rank < shared) starts[rank + 1] = starts[rank] + bytes;
    else worker_bytes = std::max(worker_bytes, bytes);
  }
  const size_t places = std::min<size_t>(schedule.workers, count + shared);
  const Workspace workspace(starts[shared] + places * worker_bytes, batch.memory_limit);

  std::vector<char*> memory(shared);
  std::vector<std::atomic<int>> halves_done(shared);
  for (size_t rank = 0; rank < shared; ++rank) {
    memory[rank] = workspace.part(starts[rank], starts[rank + 1] - starts[rank]);
    kernel(rank).prepare(utterance(rank), memory[rank]);
  }
  run_tasks(batch.threads, schedule.workers, 2 * shared, [&](size_t task, int) {
    const size_t rank = task / 2;
    kernel(rank).sweep_in(memory[rank], task % 2);
    if (halves_done[rank]++) losses[schedule.order[rank]] = kernel(rank).join(memory[rank]);
    else clear_padding(utterance(rank), batch.number_bytes);
  });

  const auto finish = [&](size_t rank, char* memory, int half) {
    if (utterance(rank).gradient) kernel(rank).sweep_out(memory, half);
  };
  // Little is left of a shared utterance, so it comes last and evens out the threads.
  run_tasks(batch.threads, schedule.workers, count + shared, [&](size_t task, int worker) {
    const size_t rank = shared + task;
    if (rank >= count) {
      const size_t half = rank - count;
      return finish(half / 2, memory[half / 2], half % 2);
    }
    clear_padding(utterance(rank), batch.number_bytes);
    losses[schedule.order[rank]] = 0;
    if (!utterance(rank).frames) return;
    char* const own = workspace.part(starts[shared] + worker * worker_bytes, worker_bytes);
    kernel(rank).prepare(utterance(rank), own);
    kernel(rank).sweep_in(own, 0);
    kernel(rank).sweep_in(own, 1);
    losses[schedule.order[rank]] = kernel(rank).join(own);
    finish(rank, own, 1);
    finish(rank, own, 0);
  });
}

}  // namespace

void compute_losses(Batch& batch, double* losses) {
  const Kernels& kernels = *batch.kernels;
  const auto is_short = [&](const Utterance& each) {
    return !each.digits && kernels.is_short(each);
  };
  const auto general = [&](const Utterance& each) {
    return each.digits ? &kernels.wide_loss : &kernels.fast_loss;
  };
  // The wide kernel multiplies each logit by log2(e), exactly.
  fast_then_wide(batch, losses, batch.number_bytes == 4 ? 29 : 53, [&](const Schedule& schedule) {
    run_losses(batch, schedule, losses, [&](const Utterance& each) {
      return is_short(each) ? &kernels.short_loss : general(each);
    });
    std::vector<size_t> again;
    for (const size_t index : schedule.order) {
      if (losses[index] == kUnresolved && is_short(batch.utterances[index])) again.push_back(index);
    }
    if (!again.empty()) run_losses(batch, Schedule(batch, again), losses, general);
  });
}

std::vector<double> normalize_where_normalized(Batch& batch) {
  std::vector<double> added(batch.utterances.size());
  double numbers = 0;
  for (const Utterance& each : batch.utterances) numbers += each.frames * (each.classes + 32.0);
  run_tasks(batch.threads, workers_for(numbers, batch), added.size(), [&](size_t index, int) {
    Utterance& utterance = batch.utterances[index];
    const double sum = batch.kernels->log_of_sums(utterance);
    utterance.normalize = utterance.with_softmax = sum == sum;
    added[index] = utterance.normalize ? sum : 0;
  });
  return added;
}

void clear_gradient(Utterance utterance, size_t number_bytes) {
  utterance.frames = 0;
  clear_padding(utterance, number_bytes);
}

void compute_alignments(Batch& batch, double* losses, int32_t* states, double* log_probabilities) {
  fast_then_wide(batch, losses, 0, [&](const Schedule& schedule) {
    size_t bytes = 0;
    for (const size_t index : schedule.order) {
      const Utterance& each = batch.utterances[index];
      bytes = std::max(bytes, narrowest(batch.kernels->align, each).workspace_bytes(each));
    }
    const size_t count = schedule.order.size(), places = std::min<size_t>(schedule.workers, count);
    const Workspace workspace(bytes * places, batch.memory_limit);
    run_tasks(batch.threads, schedule.workers, count, [&](size_t rank, int worker) {
      const size_t index = schedule.order[rank];
      const Utterance& utterance = batch.utterances[index];
      const size_t row = index * utterance.padded_frames;
      losses[index] = narrowest(batch.kernels->align, utterance)
                          .run(utterance, workspace.part(worker * bytes, bytes), states + row,
                               log_probabilities + row);
    });
  });
}

void scale_gradients(const Batch& batch) {
  double numbers = 0;
  for (const Utterance& each : batch.utterances) numbers += double(each.frames) * each.classes;
  const int workers = workers_for(numbers / 8, batch);
  run_tasks(batch.threads, workers, 2 * batch.utterances.size(), [&](size_t task, int) {
    const Utterance& utterance = batch.utterances[task / 2];
    if (utterance.weight == 1) return;
    const int middle = utterance.frames / 2;
    for (int t = task % 2 ? middle : 0; t < (task % 2 ? utterance.frames : middle); ++t) {
      batch.kernels->scale(utterance.gradient + t * utterance.gradient_stride, utterance.classes,
                           utterance.weight);
    }
  });
}

}  // namespace xb
