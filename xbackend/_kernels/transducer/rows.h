// The transducer's work on rows of logits, and its lattice on vector lanes. See kernel.h.

#define XB_INLINED __attribute__((always_inline))

template <class R>
struct TransducerRows {
  using N = Lanes<R>;
  using Real = typename N::Real;
  using Run = transducer::Run;
  static constexpr int W = N::kWidth;
  static constexpr R kInfinity = __builtin_inf();
  static constexpr R kTiny = N::kSingle ? 0x1p-120 : 0x1p-1000;  // Nothing smaller is written.

  static void reduce(const transducer::Options& options, const Run run, void* hidden_memory) {
    const int tokens = int(options.tokens), blank = int(options.blank);
    const int durations = int(options.duration_count);
    R* const hidden = static_cast<R*>(hidden_memory);
    const auto copy_arcs = [&](int i, int label, R peak, R others) XB_INLINED {
      const R* const row = run.row<R>(i);
      R* const record = run.record<R>(i);
      record[transducer::kPeak] = peak;
      record[transducer::kOthers] = others;
      record[transducer::kBlank] = row[blank];
      record[transducer::kLabel] = label < 0 ? -kInfinity : row[label];
      for (int d = 0; d < durations; ++d) record[transducer::kDurations + d] = row[tokens + d];
    };
    if (!options.normalize) {
      for (int i = 0; i < run.count; ++i) copy_arcs(i, run.label(i), 0, 0);
      return;
    }
    // Short rows that have one label go together, so that one transposition reduces them all.
    const int together = run.label_stride ? 1 : smaller(W, larger(1, 4096 / tokens));
    for (int first = 0; first < run.count; first += together) {
      const int size = smaller(together, run.count - first), label = run.label(first);
      if (!first || run.label_stride) hide(hidden, blank, label, -kInfinity);
      Real lanes[W];
      for (int i = 0; i < W; ++i)
        lanes[i] = i < size ? peaks(run.row<R>(first + i), hidden, tokens) : lanes[0];
      N::transpose(lanes);
      Real top = lanes[0];
      XB_UNROLL for (int i = 1; i < W; ++i) top = N::max(lanes[i], top);
      const Real shift = N::where(top != -kInfinity, top);
      for (int i = 0; i < size; ++i) {
        lanes[i] = terms(run.row<R>(first + i), hidden, tokens, shift[i], size * run.logits_stride);
      }
      const Real others = N::sums(lanes);
      top = N::select(top < kInfinity, top, top - top);
      for (int i = 0; i < size; ++i) copy_arcs(first + i, label, top[i], others[i]);
      if (first + size == run.count || run.label_stride) hide(hidden, blank, label, 0);
    }
  }

  static void expand(const transducer::Options& options, const Run run, double weight,
                     void* gradient) {
    const int tokens = int(options.tokens), blank = int(options.blank);
    const int durations = int(options.duration_count);
    const R scale = R(weight), clamp = R(options.clamp);
    const auto finished = [&](R x) XB_INLINED {
      x = larger(-clamp, smaller(clamp, x)) * scale;
      return __builtin_fabs(x) < kTiny ? 0 : x;
    };
    R* to = static_cast<R*>(gradient);
    for (int i = 0; i < run.count; ++i, to += tokens + durations) {
      const R* const record = run.record<R>(i);
      if (record[transducer::kPeak] == kInfinity) {
        __builtin_memset(to, 0, (tokens + durations) * sizeof(R));
        continue;
      }
      spread(run.row<R>(i), tokens, record, clamp, scale, run.logits_stride, to);
      to[blank] = finished(record[transducer::kBlank]);
      if (run.label(i) >= 0) to[run.label(i)] = finished(record[transducer::kLabel]);
      for (int d = 0; d < durations; ++d)
        to[tokens + d] = finished(record[transducer::kDurations + d]);
    }
  }

  static void mask(uint64_t seed, int64_t cell, int32_t least, double kept, int units, void* row) {
    using Single = Lanes<float>;
    const uint64_t key = key_of_cell(seed, cell);
    R* const to = static_cast<R*>(row);
    int unit = 0;
    if constexpr (N::kSingle) {
      const auto lanes = __builtin_convertvector(N::indices(), Single::Unsigned);
      for (; unit + W <= units; unit += W) {
        const auto bits = Single::Int(bits_of_unit(key, lanes + unsigned(unit)));
        N::store(to + unit, N::where(bits >= least, N::all(R(kept))));
      }
    }
    for (; unit < units; ++unit)
      to[unit] = int32_t(bits_of_unit(key, unsigned(unit))) >= least ? R(kept) : 0;
  }

 private:
  static XB_INLINE void hide(R* hidden, int blank, int label, R value) {
    hidden[blank] = hidden[label < 0 ? blank : label] = value;
  }

  // Its largest lane is the row's peak.
  static XB_INLINE Real peaks(const R* row, const R* hidden, int tokens) {
    const auto at = [&](int v) XB_INLINED { return N::load(row + v) + N::load(hidden + v); };
    if (tokens < W) return short_row(row, hidden, tokens);
    Real top = at(tokens - W);
    int v = 0;
    for (; v + 4 * W < tokens; v += 4 * W) {
      top = N::max(N::max(N::max(at(v), at(v + W)), N::max(at(v + 2 * W), at(v + 3 * W))), top);
    }
    for (; v + W < tokens; v += W) top = N::max(at(v), top);
    return top;
  }

  static XB_INLINE Real short_row(const R* row, const R* hidden, int tokens) {
    Real x = N::all(-kInfinity);
    for (int v = 0; v < tokens; ++v) x[v] = row[v] + hidden[v];
    return x;
  }

  // Calls visit(x, v, is_last) for groups of up to four vectors that cover `tokens` >= W. x[i] is
  // read(v + i * W), but the last group ends with read(tokens - W). The next row is `ahead` bytes
  // on.
  template <class Read, class Visit>
  static XB_INLINE void in_groups(const R* row, int tokens, ptrdiff_t ahead, Read read,
                                  Visit visit) {
    int v = 0;
    for (; v + 4 * W < tokens; v += 4 * W) {
      XB_UNROLL for (int byte = 0; byte < 4 * int(sizeof(Real)); byte += 64)
          prefetch<false>(row, ahead + v * ptrdiff_t(sizeof(R)) + byte);
      Real x[] = {read(v), read(v + W), read(v + 2 * W), read(v + 3 * W)};
      visit(x, v, false);
    }
    prefetch<false>(row, ahead + v * ptrdiff_t(sizeof(R)));
    prefetch<false>(row, ahead + v * ptrdiff_t(sizeof(R)) + 64);
    prefetch<false>(row, ahead + (tokens - 1) * ptrdiff_t(sizeof(R)));
    const Real last = read(tokens - W);
    if (v + 3 * W < tokens) {
      Real x[] = {read(v), read(v + W), read(v + 2 * W), last};
      visit(x, v, true);
    } else if (v + 2 * W < tokens) {
      Real x[] = {read(v), read(v + W), last};
      visit(x, v, true);
    } else if (v + W < tokens) {
      Real x[] = {read(v), last};
      visit(x, v, true);
    } else {
      Real x[] = {last};
      visit(x, v, true);
    }
  }

  // exp(x) for x <= 0 or NaN, which is 0 or at least kTiny.
  template <int kCount>
  static XB_INLINE void exponentiate(Real (&x)[kCount]) {
    const Exponential<R> exp(Real{});
    XB_UNROLL for (Real& each : x) each = N::max(N::all(-R(N::kBias) * Exponential<R>::kLn2), each);
    exp.apply_in_range(x);
  }

  // Its lanes add up to the sum of the row's exp(logit - top).
  static XB_INLINE Real terms(const R* row, const R* hidden, int tokens, R top, ptrdiff_t ahead) {
    if (tokens < W) {
      Real x[] = {short_row(row, hidden, tokens) - top};
      exponentiate(x);
      return x[0];
    }
    // Summing in blocks keeps the rounding error of a huge vocabulary small.
    Real sum = {}, block = {};
    // The last vector's first lanes repeat those of the one before.
    const typename N::Int is_new = N::indices() >= R(-tokens & (W - 1));
    in_groups(
        row, tokens, ahead,
        [&](int v) XB_INLINED { return N::load(row + v) + N::load(hidden + v) - top; },
        [&](auto& x, int v, bool is_last) XB_INLINED {
          constexpr int kCount = sizeof x / sizeof x[0];
          exponentiate(x);
          if (is_last) x[kCount - 1] = N::where(is_new, x[kCount - 1]);
          if constexpr (kCount == 4) x[0] = (x[0] + x[1]) + (x[2] + x[3]);
          XB_UNROLL for (int i = 1; i < kCount % 4; ++i) x[0] += x[i];
          if (is_last) sum = tokens > 4 * W ? sum + block + x[0] : x[0];
          else block += x[0];
          if (!is_last && v % (64 * W) == 60 * W) sum += block, block = Real{};
        });
    return sum;
  }

  // The gradient of the tokens that have no arc. That of the two others is written over it.
  static XB_INLINE void spread(const R* row, int tokens, const R* record, R clamp, R scale,
                               ptrdiff_t ahead, R* to) {
    const R top = record[transducer::kPeak], factor = record[transducer::kOthers];
    if (factor == 0) return void(__builtin_memset(to, 0, tokens * sizeof(R)));
    // A smaller term would give a denormal, in one of the two products.
    const R least = kTiny / smaller<R>(factor, factor * __builtin_fabs(scale));
    const auto read = [&](Real x) XB_INLINED { return N::min(x - top, Real{}); };
    const auto finished = [&](Real x) XB_INLINED {
      return N::min(N::all(clamp), N::where(x > least, x) * factor) * scale;
    };
    if (tokens < W) {
      Real x[] = {read(RowSoftmax<R>::load_tail(row, tokens))};
      exponentiate(x);
      const Real result = finished(x[0]);
      for (int v = 0; v < tokens; ++v) to[v] = result[v];
      return;
    }
    in_groups(
        row, tokens, ahead, [&](int v) XB_INLINED { return read(N::load(row + v)); },
        [&](auto& x, int v, bool is_last) XB_INLINED {
          constexpr int kCount = sizeof x / sizeof x[0];
          exponentiate(x);
          XB_UNROLL for (int i = 0; i < kCount; ++i)
              N::store(to + (is_last && i == kCount - 1 ? tokens - W : v + i * W), finished(x[i]));
        });
  }
};

// The lattice's `Team`: the lanes of one thread.
struct LaneTeam {
  using N = Lanes<double>;
  using Real = N::Real;
  using Mask = N::Int;
  static constexpr int kLanes = N::kWidth;
  static constexpr double kRounder = Exponential<double>::kRounder;

  template <class R>
  struct Records {
    R* first;
    long long stride;
    int last;  // Lanes after this one have no record, and read its.

    XB_INLINE Real read(int field) const {
      Real x;
      XB_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = first[smaller(i, last) * stride + field];
      return x;
    }
    XB_INLINE void write(int field, Mask where, Real x) const {
      XB_UNROLL for (int i = 0; i < kLanes; ++i) if (where[i]) first[i * stride + field] = R(x[i]);
    }
  };

  static XB_INLINE int first() { return 0; }
  static XB_INLINE int step() { return kLanes; }
  static XB_INLINE void sync() {}
  static XB_INLINE double sum(Real x) { return N::sum(x); }

  static XB_INLINE double infinity() { return __builtin_inf(); }
  static XB_INLINE double not_a_number() { return __builtin_nan(""); }
  template <class R>
  static XB_INLINE R abs(R x) {
    return R(__builtin_fabs(x));
  }
  static XB_INLINE double log(double x) { return __builtin_log(x); }
  static XB_INLINE Real all(double x) { return N::all(x); }
  static XB_INLINE Real lanes(int first) { return N::indices() + double(first); }
  static XB_INLINE Real select(Mask mask, Real a, Real b) { return N::select(mask, a, b); }
  static XB_INLINE Real max(Real a, Real b) { return N::max(a, b); }
  static XB_INLINE bool any(Mask mask) { return N::any(mask); }
  static XB_INLINE Real load(const double* from) { return N::load(from); }
  static XB_INLINE Real load(Mask mask, const double* from, double otherwise) {
    return N::select(mask, N::load(from), N::all(otherwise));
  }
  static XB_INLINE void store(double* to, Real x) { N::store(to, x); }

  // A diagonal is too short to hide the latency of Horner's scheme, so this is Estrin's.
  static XB_INLINE Real exp(Real x, Real& octaves) {
    using E = Exponential<double>;
    octaves = E::octaves(x);
    const Real r =
        N::multiply_add(octaves, all(-E::kLn2Low), N::multiply_add(octaves, all(-E::kLn2High), x));
    const auto line = [&](double a, double b)
                          XB_INLINED { return N::multiply_add(r, all(1 / b), all(1 / a)); };
    const Real r2 = r * r, r4 = r2 * r2;
    const Real low = N::multiply_add(r2, line(2, 6), line(1, 1));
    const Real middle = N::multiply_add(r2, line(720, 5040), line(24, 120));
    const Real high = N::multiply_add(r2, line(3628800, 39916800), line(40320, 362880));
    const Real rest = N::multiply_add(r4, line(479001600, 6227020800), high);
    return N::multiply_add(r4 * r4, rest, N::multiply_add(r4, middle, low));
  }

  // 2^n for a whole n <= 1, or 0 where that is negligible.
  static XB_INLINE Real power(Real n) {
    return N::where(n > -400.0,
                    N::from_bits(N::to_exponent_field(N::bits(n + (kRounder + N::kBias)))));
  }

  static XB_INLINE void normalize(Real& mantissa, Real& exponent) {
    const auto field = N::Int(N::Unsigned(N::bits(mantissa)) >> N::kMantissaBits);
    exponent += N::from_bits(field | N::bits(N::all(0x1p52))) - (0x1p52 + N::kBias);
    mantissa =
        N::from_bits((N::bits(mantissa) & ((1LL << N::kMantissaBits) - 1)) | N::bits(N::all(1)));
  }
};

template <class R, bool kHasDurations>
struct LaneLattice {
  using Lattice = TransducerLattice<LaneTeam, R, kHasDurations>;

  static size_t workspace_doubles(const transducer::Options& options, int frames, int labels) {
    return Lattice(options, frames, labels, nullptr, nullptr).workspace_size();
  }

  // With its own copy of the options, the compiler need not read them again after each store.
  static double run(const transducer::Options options, int frames, int labels, void* records,
                    double* workspace, bool wants_gradient) {
    LaneTeam team;
    Lattice lattice(options, frames, labels, static_cast<R*>(records), workspace);
    const double loss = lattice.forward(team);
    if (wants_gradient) lattice.backward(team, loss);
    return loss;
  }

  static constexpr transducer::LatticeKernel kKernel = {workspace_doubles, run};
};

template <class R>
constexpr transducer::Kernel kTransducerKernel = {
    TransducerRows<R>::reduce, TransducerRows<R>::expand, TransducerRows<R>::mask,
    LaneLattice<R, false>::kKernel, LaneLattice<R, true>::kKernel};
