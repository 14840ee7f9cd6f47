// One utterance's lattice, for RNN-T and TDT, on the CPU and on a GPU. It includes nothing.
//
// An arc leaves the cell (t, u) for (t + d, u) on a blank, or for (t + d, u + 1) on the next label.
// In RNN-T, d is 1 for the blank and 0 for the label. In TDT each has an arc for every duration,
// but a blank needs d > 0. A path runs from (0, 0) to (T, U), which only a blank may reach.
//
//   alpha(cell) = sum over its incoming arcs of alpha(source) * weight(arc)
//
// Every arc leads to a later diagonal t + u, so a diagonal's cells are computed side by side. A
// probability is a mantissa and an exponent, both doubles, so none underflows and no logarithm is
// taken. Each cell keeps the terms of its sum, and the posterior flows back in their proportions:
//
//   posterior(arc) = occupancy(target) * term(arc) / alpha(target)
//   occupancy(cell) = sum over its outgoing arcs of posterior(arc)
//
// The softmax of the arcs' own classes is taken here, in doubles. A converged model's gradient is
// a small difference of those probabilities and the posteriors, and floats would lose it.
//
// `Team` computes a diagonal: one thread's vector lanes, or a block's threads. It has
//
//   Real, Mask, kLanes        its numbers, their comparisons, and how many each holds
//   first(), step(), sync()   a member's place, the distance to its next, and a barrier
//   all, lanes, select, max, abs, any, load, store, sum
//   exp(x, octaves)           the mantissa, within a factor of 2 of 1
//   power(n), normalize(mantissa, exponent)
//   Records<R>                a member's records, with read(field) and write(field, mask, x)

#ifdef __CUDACC__
#define XB_UNROLL_TWICE
#else
#define XB_UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

// Without kMayHaveDurations, the compiler knows RNN-T's two arcs.
template <class Team, class R, bool kMayHaveDurations>
class TransducerLattice {
  using Real = typename Team::Real;
  using Mask = typename Team::Mask;
  using Records = typename Team::template Records<R>;

 public:
  // A score that is further below its cell's best counts as -inf.
  static constexpr double kWidestGap = 0x1p31;

  // `records` has room for padded_frames * padded_states. There is at least one frame.
  XB_INLINE TransducerLattice(const transducer::Options& options, int frames, int labels,
                              R* records, double* workspace)
      : options_(options),
        frames_(frames),
        labels_(labels),
        width_(((frames <= labels ? frames : labels + 1) + Team::kLanes - 1) / Team::kLanes *
               Team::kLanes),
        records_(records) {
    for (int slot = 0; slot < slots(); ++slot) {
      if (advance(slot, 1) + 2 > ring_) ring_ = advance(slot, 1) + 2;
    }
    ring_ = int(smaller(ring_, frames + labels + 1LL));
    if (!workspace) return;
    flows_ = workspace + margin();
    diagonals_ = flows_ + 4LL * slots() * ring_ * width_;
  }

  // In doubles. `workspace_doubles` in cuda.py has this for one lane.
  XB_INLINE long long workspace_size() const {
    return (4LL * slots() * ring_ + (frames_ + labels_ + 1LL) * planes()) * width_ + 2 * margin();
  }

  // Returns the loss. A cell that has no row ends every path, and gets log2(alpha) in kOthers.
  XB_INLINE double forward(Team& team) {
    Real faults = {};
    for (int n = 0; n < frames_ + labels_; ++n) {
      for (int u = lowest(n) + team.first(); u <= highest(n); u += team.step()) {
        const Place place = place_of(n, u);
        Real mantissa, exponent;
        arrive(place, mantissa, exponent);
        faults += leave(place, mantissa, exponent);
      }
      team.sync();
    }
    Real mantissa = {}, exponent = {};
    if (team.first() == 0) arrive(place_of(frames_ + labels_, labels_), mantissa, exponent);
    const Mask is_first = Team::lanes(team.first()) == 0.0;
    const double total = team.sum(Team::select(is_first, mantissa, Real{}));
    const double octaves = team.sum(Team::select(is_first, exponent, Real{}));
    if (team.sum(faults) != 0) return Team::not_a_number();
    if (octaves < kZero / 2) return Team::infinity();
    const double loss = -(Team::log(total) + octaves * 0.6931471805599453);
    return loss <= 0 && options_.normalize && options_.delay_penalty == 0 ? 0 : loss;
  }

  // Turns the records into gradients, given what `forward` has returned.
  XB_INLINE void backward(Team& team, double loss) {
    Real size = {};
    if (loss - loss == 0) {
      double* const end = plane(frames_ + labels_, 2 * slots() + kScale);
      if (team.first() == 0) Team::store(end, 1.0 / Team::load(end));
      team.sync();
      for (int n = frames_ + labels_ - 1; n >= 0; --n) {
        for (int u = lowest(n) + team.first(); u <= highest(n); u += team.step()) {
          size += pull_back(place_of(n, u));
        }
        team.sync();
      }
    }
    // Cells below this add up to about one rounding error of the utterance's gradient.
    const double least =
        team.sum(size) * (sizeof(R) == 4 ? 0x1p-24 : 0x1p-53) / (frames_ + labels_);
    const R dropped = R(Team::infinity()), limit = loss == Team::infinity() ? dropped : R(least);
    for (long long t = 0; t < frames_; ++t) {
      for (int u = team.first() / Team::kLanes; u <= labels_; u += team.step() / Team::kLanes) {
        R* const record = records_ + (t * options_.padded_states + u) * fields();
        if (loss != loss) {
          for (int field = 0; field < fields(); ++field) record[field] = R(loss);
          continue;
        }
        R own = 0;
        for (int field = transducer::kOthers; field < fields(); ++field)
          own += Team::abs(record[field]);
        if (!(own > limit)) record[transducer::kPeak] = dropped;
      }
    }
  }

 private:
  static constexpr double kZero = -1e18;  // the exponent of a probability of 0
  static constexpr double kTiny = sizeof(R) == 4 ? 0x1p-120 : 0x1p-900;

  // After the arcs' terms, a diagonal has these planes. kScale is the sum of the terms, and on the
  // way back the occupancy over that. The others are probabilities, or for kOtherOdds its factor.
  enum Plane { kScale, kBlankOdds, kLabelOdds, kOtherOdds, kDurationOdds };

  // A member's cells on diagonal n, from u on.
  struct Place {
    int n, u, offset;
    Real t, states;
    Mask exists;
  };

  struct Weight {
    Real mantissa, exponent;
  };

  XB_INLINE int durations() const { return kMayHaveDurations ? int(options_.duration_count) : 0; }
  XB_INLINE int slots() const { return durations() ? durations() : 1; }  // the arcs of each token
  XB_INLINE int fields() const { return transducer::kDurations + durations(); }
  XB_INLINE int planes() const { return 2 * slots() + kDurationOdds + durations(); }

  static XB_INLINE long long smaller(long long a, long long b) { return a < b ? a : b; }
  XB_INLINE int lowest(int n) const {
    return n < frames_ ? 0 : int(smaller(n - frames_ + 1, labels_));
  }
  XB_INLINE int highest(int n) const { return int(smaller(n, labels_)); }
  // Lanes that are masked may read this far beyond either end.
  XB_INLINE int margin() const { return Team::kLanes > 1 ? ring_ + 2 * Team::kLanes : 0; }

  // The frames by which an arc moves on. `labels` is 0 for the blank's, and 1 for the label's.
  XB_INLINE int advance(int slot, int labels) const {
    return durations() ? int(options_.durations[slot]) : 1 - labels;
  }

  XB_INLINE double* plane(int n, int index) const {
    return diagonals_ + (n * 1LL * planes() + index) * width_;
  }

  // The mantissas of what leaves a recent diagonal along an arc. The exponents follow them.
  XB_INLINE double* flow(int n, int arc) const {
    return flows_ + ((kMayHaveDurations ? n % ring_ : n & 1) * 2LL * slots() + arc) * 2 * width_;
  }

  XB_INLINE Place place_of(int n, int u) const {
    const Real states = Team::lanes(u);
    return {n, u, u - lowest(n), double(n) - states, states, states <= double(highest(n))};
  }

  XB_INLINE Records records_at(const Place& at) const {
    const long long cell = (at.n - at.u) * options_.padded_states + at.u;
    return {records_ + cell * fields(), (1 - options_.padded_states) * fields(),
            highest(at.n) - at.u};
  }

  XB_INLINE Mask may_leave(const Place& at, int frames, int labels) const {
    const Real next = at.t + double(frames);
    const Mask is_last = at.states == double(labels_), is_inside = next < double(frames_);
    if (labels) return at.exists & is_inside & (at.states < double(labels_));
    return at.exists & (is_inside | (is_last & (next == double(frames_))));
  }

  XB_INLINE void arrive(const Place& at, Real& mantissa, Real& exponent) const {
    mantissa = Real{};
    exponent = Team::all(at.n ? kZero : 0);
    // The first round finds the largest exponent, and the second adds the terms at that scale.
    XB_UNROLL_TWICE for (int round = 0; round < 2; ++round) {
      const int arcs = 2 * slots();
      XB_UNROLL_TWICE for (int arc = 0; arc < arcs; ++arc) {
        const int labels = arc & 1, frames = advance(arc / 2, labels), n = at.n - frames - labels;
        if (n == at.n || n < 0) continue;
        const Real t = at.t - double(frames);
        const Mask came =
            at.exists & (t >= 0.0) & (t < double(frames_)) & (at.states >= double(labels));
        const double* const from = flow(n, arc) + (at.u - labels - lowest(n));
        const Real own = Team::load(came, from + width_, kZero);
        if (round == 0) {
          exponent = Team::max(exponent, own);
        } else {
          const Real term = Team::load(came, from, 0) * Team::power(own - exponent);
          Team::store(plane(at.n, arc) + at.offset, term);
          mantissa += term;
        }
      }
    }
    mantissa = Team::select(mantissa > 0.0, mantissa, Team::all(1));
    Team::store(plane(at.n, 2 * slots() + kScale) + at.offset, mantissa);
    Team::normalize(mantissa, exponent);
  }

  // `faults` becomes 1 where the score is NaN or too large.
  static XB_INLINE Weight weight_of(Real score, Real& faults) {
    faults = Team::select(score <= kWidestGap, faults, Team::all(1));
    const Mask is_possible = (score >= -kWidestGap) & (score <= kWidestGap);
    Real octaves;
    const Real mantissa = Team::exp(Team::select(is_possible, score, Real{}), octaves);
    return {mantissa, Team::select(is_possible, octaves, Team::all(kZero))};
  }

  static XB_INLINE Real plain(Weight x) { return x.mantissa * Team::power(x.exponent); }

  // Writes the cells' flows and probabilities. The result is 1 in a cell that has no softmax.
  XB_INLINE Real leave(const Place& at, Real mantissa, Real exponent) const {
    const Records records = records_at(at);
    const Real peak = records.read(transducer::kPeak);
    const Mask lacks_row = at.exists & (peak == Team::infinity());
    const Mask has_row = at.exists & (peak != Team::infinity());
    if (Team::any(lacks_row)) {
      records.write(transducer::kOthers, lacks_row, exponent + mantissa - 0.9);
    }
    if (!Team::any(has_row)) {
      for (int arc = 0; arc < 2 * slots(); ++arc) {
        Team::store(flow(at.n, arc) + at.offset, Team::all(1));
        Team::store(flow(at.n, arc) + at.offset + width_, Team::all(kZero));
      }
      return Real{};
    }

    Real faults = {};
    double* const odds = plane(at.n, 2 * slots()) + at.offset;
    const Real blank = records.read(transducer::kBlank), label = records.read(transducer::kLabel);
    const Real top = options_.normalize ? Team::max(Team::max(blank, label), peak) : Real{};
    Weight tokens[] = {weight_of(blank - top, faults), weight_of(label - top, faults)};
    if (options_.normalize) {
      const Real terms[] = {plain(tokens[0]), plain(tokens[1]),
                            plain(weight_of(peak - top, faults))};
      const Real total = terms[0] + terms[1] + terms[2] * records.read(transducer::kOthers);
      faults = Team::select(total > 0.0, faults, Team::all(1));
      const Real inverse = 1.0 / total;
      Team::store(odds + kBlankOdds * width_, terms[0] * inverse);
      Team::store(odds + kLabelOdds * width_, terms[1] * inverse);
      Team::store(odds + kOtherOdds * width_, terms[2] * inverse);
      mantissa *= inverse;
    }
    if (options_.delay_penalty != 0) {
      const Weight delay = weight_of(options_.delay_penalty * ((frames_ - 1) / 2.0 - at.t), faults);
      tokens[1] = {tokens[1].mantissa * delay.mantissa, tokens[1].exponent + delay.exponent};
    }

    Real offset = Team::all(options_.sigma);
    if (durations() && options_.normalize) {
      Real longest = records.read(transducer::kDurations), total = {};
      for (int slot = 1; slot < slots(); ++slot) {
        longest = Team::max(longest, records.read(transducer::kDurations + slot));
      }
      for (int slot = 0; slot < slots(); ++slot) {
        const Real term =
            plain(weight_of(records.read(transducer::kDurations + slot) - longest, faults));
        Team::store(odds + (kDurationOdds + slot) * width_, term);
        total += term;
      }
      for (int slot = 0; slot < slots(); ++slot) {
        double* const own = odds + (kDurationOdds + slot) * width_;
        Team::store(own, Team::load(own) / total);
      }
      mantissa /= total;
      offset += longest;
    }
    for (int slot = 0; slot < slots(); ++slot) {
      Weight so_far = {mantissa, exponent};
      if (durations()) {
        const Weight own = weight_of(records.read(transducer::kDurations + slot) - offset, faults);
        so_far = {mantissa * own.mantissa, exponent + own.exponent};
      }
      XB_UNROLL_TWICE for (int labels = 0; labels < 2; ++labels) {
        double* const to = flow(at.n, 2 * slot + labels) + at.offset;
        const Mask goes = has_row & may_leave(at, advance(slot, labels), labels);
        const Real octaves = Team::max(so_far.exponent + tokens[labels].exponent, Team::all(kZero));
        Team::store(to,
                    Team::select(goes, so_far.mantissa * tokens[labels].mantissa, Team::all(1)));
        Team::store(to + width_, Team::select(goes, octaves, Team::all(kZero)));
      }
    }
    return Team::select(has_row, faults, Real{});
  }

  XB_INLINE Real posterior(const Place& at, Mask has_row, int slot, int labels) const {
    const int frames = advance(slot, labels), n = at.n + frames + labels;
    if (n == at.n || n > frames_ + labels_) return Real{};
    const Mask goes = has_row & may_leave(at, frames, labels);
    const int offset = at.u + labels - lowest(n);
    return Team::load(goes, plane(n, 2 * slots() + kScale) + offset, 0) *
           Team::load(goes, plane(n, 2 * slot + labels) + offset, 0);
  }

  // Writes the cells' gradients, and returns their sizes.
  XB_INLINE Real pull_back(const Place& at) const {
    const Records records = records_at(at);
    const Mask has_row = at.exists & (records.read(transducer::kPeak) != Team::infinity());
    Real blank = {}, label = {}, size = {};
    for (int slot = 0; slot < slots(); ++slot) {
      blank += posterior(at, has_row, slot, 0);
      label += posterior(at, has_row, slot, 1);
    }
    double* const odds = plane(at.n, 2 * slots()) + at.offset;
    const Real occupancy = Team::select(blank + label > 0x1p-400, blank + label, Real{});
    Team::store(odds + kScale * width_, occupancy / Team::load(odds + kScale * width_));
    if (!Team::any(has_row)) return size;

    const Mask has_odds = has_row & (Team::all(double(options_.normalize)) != 0.0);
    const Real blank_odds = Team::load(has_odds, odds + kBlankOdds * width_, 0);
    const Real label_odds = Team::load(has_odds, odds + kLabelOdds * width_, 0);
    const Real factor = Team::load(has_odds, odds + kOtherOdds * width_, 0);
    // Without a softmax, 1 minus an arc's probability is 1.
    const Real rest =
        Team::select(has_odds, factor * records.read(transducer::kOthers), Team::all(1));
    label *= 1 + options_.fastemit;
    size += write(records, transducer::kOthers, has_row, (blank + label) * factor);
    size += write(records, transducer::kBlank, has_row,
                  label * blank_odds - blank * (label_odds + rest));
    size += write(records, transducer::kLabel, has_row,
                  blank * label_odds - label * (blank_odds + rest));
    for (int slot = 0; slot < durations(); ++slot) {
      const Real own = posterior(at, has_row, slot, 0) +
                       posterior(at, has_row, slot, 1) * (1 + options_.fastemit);
      const Real expected = Team::load(has_odds, odds + (kDurationOdds + slot) * width_, 0);
      size +=
          write(records, transducer::kDurations + slot, has_row, (blank + label) * expected - own);
    }
    return size;
  }

  static XB_INLINE Real write(const Records& records, int field, Mask where, Real gradient) {
    const Real size = Team::max(gradient, -gradient);
    const Mask matters = where & (size > kTiny);
    records.write(field, where, Team::select(matters, gradient, Real{}));
    return Team::select(matters, size, Real{});
  }

  const transducer::Options& options_;
  const int frames_, labels_;
  const long long width_;
  R* const records_;
  int ring_ = 2;  // the diagonals whose flows are kept
  double *flows_ = nullptr, *diagonals_ = nullptr;
};
