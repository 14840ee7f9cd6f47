#include "bindings.h"

#include <algorithm>
#include <cstring>

#include "plain_problem.h"

namespace xb {
namespace {

struct NamedSet {
  const char* name;
  const InstructionSet* kernels;
};

// Those that this processor runs, the fastest first.
std::vector<NamedSet> find_instruction_sets() {
  std::vector<NamedSet> builds;
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef XB_EMULATE
  const bool avx512 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl");
#endif
  if (avx512) builds.push_back({"avx512", &kAvx512});
  if (avx2) builds.push_back({"avx2", &kAvx2});
#endif
  builds.push_back({"portable", &kPortable});
  return builds;
}

const std::vector<NamedSet> kInstructionSets = find_instruction_sets();

}  // namespace

std::string build_names() {
  std::string names;
  for (const NamedSet& each : kInstructionSets)
    names += (names.empty() ? "" : " ") + std::string(each.name);
  return names;
}

const InstructionSet& instruction_set(const char* build) {
  const auto is_named = [&](auto& each) { return !std::strcmp(each.name, build); };
  const auto named = std::find_if(kInstructionSets.begin(), kInstructionSets.end(), is_named);
  require(named != kInstructionSets.end(), "this processor has no such build");
  return *named->kernels;
}

Batch read_frames(const Settings& settings, const Array& logits, PyObject* frame_counts) {
  const Array counts(frame_counts, "frame_counts", 'i', 1);
  return frames_of(settings, logits, counts.input<int32_t>({logits.size(0)}));
}

Batch frames_of(const Settings& settings, const Array& logits, const int32_t* frame_counts) {
  const InstructionSet& kernels = instruction_set(settings.build);
  require(settings.threads >= 1 && settings.memory_limit >= 0,
          "threads or the limit is out of range");
  const size_t bytes = logits.item_bytes();
  require(bytes == 4 || bytes == 8, "logits must be float32 or float64");
  const ptrdiff_t count = logits.size(0), frames = logits.size(1), classes = logits.size(2);
  require(classes >= 1 && std::max(frames, classes) <= kLongestAxis, "logits has the wrong shape");

  Batch batch = {std::vector<Utterance>(count),
                 bytes == 4 ? &kernels.float32 : &kernels.float64,
                 bytes,
                 {settings.threads, bool(settings.shares_openmp)},
                 size_t(settings.memory_limit)};
  for (ptrdiff_t b = 0; b < count; ++b) {
    Utterance& utterance = batch.utterances[b];
    utterance.logits = logits.bytes() + b * logits.stride(0);
    utterance.logits_stride = logits.stride(1);
    utterance.frames = frame_counts[b];
    utterance.padded_frames = int(frames);
    utterance.classes = int(classes);
    require(utterance.frames >= 0 && utterance.frames <= frames, "a frame count is out of range");
  }
  return batch;
}

std::vector<int32_t> read_labels(Batch& batch, PyObject* labels, PyObject* label_counts,
                                 int blank) {
  const Array given(labels, "labels", 'i', 1), counts(label_counts, "label_counts", 'i', 1);
  const int32_t* const first = given.input<int32_t>({});
  const int32_t* length = counts.input<int32_t>({ptrdiff_t(batch.utterances.size())});
  std::vector<int32_t> copy(first, first + given.size(0));
  size_t used = 0;
  for (Utterance& utterance : batch.utterances) {
    const int count = *length++, classes = utterance.classes;
    require(blank >= 0 && blank < classes, "blank is out of range");
    require(count >= 0 && size_t(count) <= copy.size() - used, "a label count is out of range");
    const int32_t* const target = copy.data() + used;
    check_target(target, count, utterance.frames, classes, blank);
    utterance.labels = target;
    utterance.label_count = count;
    utterance.blank = blank;
    used += count;
  }
  return copy;
}

}  // namespace xb
