// Chooses the cells whose rows a fused loss must compute.
//
// With normalised arcs, the paths that go on from a cell have a probability of at most 1. So a
// cell that has no row loses at most its alpha, and the true probability is at most that of the
// whole paths so far plus the alphas of all such cells. One whose alpha is not negligible beside
// that bound is surely needed. When none is left, what is lost is below a rounding error.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "problem.cuh"

namespace xb::transducer {

// After the lattice's forward pass, which gave `loss`. It appends the places in `records` of the
// next cells, with some of those that they lead to, so that a few dozen rounds are enough.
template <class R>
void extend_frontier(const Options& options, int frames, int labels, const R* records, double loss,
                     std::vector<int64_t>& wanted) {
  if (loss != loss) return;
  const auto record = [&](int t, int u) {
    return records + (t * options.padded_states + u) * (kDurations + options.duration_count);
  };
  const auto lacks_row = [&](int t, int u) { return record(t, u)[kPeak] == R(HUGE_VAL); };
  struct Open {
    int t, u;
    double octaves;
  };
  std::vector<Open> frontier;
  const double found = -loss * M_LOG2E;
  double top = found;
  for (int t = 0; t < frames; ++t) {
    for (int u = 0; u <= labels; ++u) {
      if (!lacks_row(t, u) || record(t, u)[kOthers] < -1e17) continue;
      frontier.push_back({t, u, record(t, u)[kOthers]});
      top = std::max(top, frontier.back().octaves);
    }
  }
  if (frontier.empty()) return;
  double sum = std::exp2(found - top);
  for (const Open& each : frontier) sum += std::exp2(std::max(each.octaves - top, -200.0));
  const double bound = top + std::log2(sum);
  // A small loss has as small a gradient. Until most paths are whole, the bound says little of it.
  const double size = found > bound - 1 ? std::clamp(-bound, 1e-30, 1.0) : 1;
  const double least =
      bound + std::log2(size * (sizeof(R) == 4 ? 0x1p-24 : 0x1p-53) / frontier.size());

  // In an untrained model every cell matters.
  const bool needs_all = -bound > 5.0 * labels + 40;
  const int height = needs_all ? frames : std::max(8, frames / 16);
  // A wrong label costs a trained model about this many octaves.
  const double octaves_for_a_label = needs_all ? 1e-6 : 12.0 / std::max(1.0, labels / 64.0);
  std::vector<int> until(labels + 1);  // the frame before which each count of labels is wanted
  auto open = frontier.begin();
  for (int t = 0; t < frames; ++t) {
    for (; open != frontier.end() && open->t == t; ++open) {
      if (open->octaves < least) continue;
      const double last = open->u + (open->octaves - least) / octaves_for_a_label;
      for (int u = open->u; u <= std::min<double>(last, labels); ++u) until[u] = t + height;
    }
    for (int u = 0; u <= labels; ++u) {
      if (t < until[u] && lacks_row(t, u)) wanted.push_back(t * options.padded_states + u);
    }
  }
}

}  // namespace xb::transducer
