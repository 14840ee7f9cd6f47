// The lattice and the emissions for logits of any size. A probability is
//
//   mantissa * 2^exponent = exp(logit), where exponent + log2(mantissa) = logit * log2(e)
//
// as in the fast kernel, but the mantissa is a double and the exponent has the digits of digits.h.
// Paths that cross the same masks, in any order, then have exactly the same exponent from them.
// Huge logits are left without the factor log2(e), which would only take more digits: paths that
// differ in those are infinitely far apart either way.
//
// An array of such numbers is held in planes: the mantissas, then each digit from the largest down.
// The utterance decides how many there are. Probability 0 has -inf as its first digit.

struct WideTable {
  const Lanes<double>::Real* planes;
  size_t columns;
};

struct WideLattice : Lattice<double> {
  static constexpr bool kFinal = true;
  static constexpr size_t kRecordBytes = 2 << 20;  // a step costs more than a miss of the cache

  struct Slots {  // one plane of them
    Real blank, label;
  };
  struct Paths {
    double mantissa;
    int count, huge_count;
    double digits[Digits::kMost];

    XB_INLINE bool exist() const { return digits[0] > -__builtin_inf(); }
    // From the largest digit down, a sum is rounded only when the other digits cannot matter.
    double octaves_over(const Paths& other) const {
      double lead = 0;
      for (int d = 0; d < count; ++d) lead += digits[d] - other.digits[d];
      return lead / kDigitScale;
    }
    double log_of_power(int octaves) const {
      double huge = 0, rest = 0;
      for (int d = 0; d < count; ++d) (d < huge_count ? huge : rest) += digits[d];
      return (huge + (rest + octaves * kDigitScale) * Exponential<double>::kLn2) / kDigitScale;
    }
    static Paths none() { return {1, 1, 0, {-__builtin_inf()}}; }
  };

  int planes;
  Slots* slots;  // by vector, then by plane; the vector before the first is all zeros

  void reserve(Arena& arena, const Utterance& utterance) {
    Lattice::reserve(arena, utterance);
    planes = 1 + utterance.digits->count;
    huge_count_ = utterance.digits->huge_count;
    zeros_ = arena.take<Slots>(size_t(1 + vectors) * planes);
    leads_ = arena.take<Leads>(kBand);
    tiles_ = arena.take<Real>(kBand * W * planes);
    edges_ = arena.take<Real>((W + 1) * planes);
  }

  XB_INLINE Paths meet(Real Slots::*state, unsigned i, const WideLattice& other, unsigned j) const {
    const Slots *a = slots + size_t(i / W) * planes, *b = other.slots + size_t(j / W) * planes;
    Paths paths;
    paths.mantissa = (a->*state)[i % W] * (b->*state)[j % W];
    paths.count = planes - 1;
    paths.huge_count = huge_count_;
    for (int p = 1; p < planes; ++p) {
      paths.digits[p - 1] = (a[p].*state)[i % W] + (b[p].*state)[j % W];
    }
    return paths;
  }

  void reset() {
    slots = zeros_ + planes;
    for (Slots* each = zeros_; each < slots + size_t(vectors) * planes; each += planes) {
      each[0] = {N::all(1), N::all(1)};
      each[1] = {N::all(-__builtin_inf()), N::all(-__builtin_inf())};
      for (int p = 2; p < planes; ++p) each[p] = Slots{};
    }
    slots[1].blank[0] = 0;
  }

  void floor_exponents() {}  // these cannot wrap

  // A band of vectors takes all the steps while it is in the first-level cache.
  void advance(WideTable table, int blank, Range range, int steps, Ratios* ratios) {
    for (int first = range.first; first < range.end; first += kBand) {
      const Range band = range.within({first, first + kBand});
      for (ptrdiff_t p = 0; p < planes; ++p) {
        spread(table.planes + p * table.columns, band, tiles_ + p * band.size() * W);
      }
      // The planes of a few masks stay in registers if their number is a constant.
      switch (planes) {
        case 2: advance<2>(table, blank, range, band, steps, ratios); break;
        case 3: advance<3>(table, blank, range, band, steps, ratios); break;
        case 4: advance<4>(table, blank, range, band, steps, ratios); break;
        case 5: advance<5>(table, blank, range, band, steps, ratios); break;
        default: advance<0>(table, blank, range, band, steps, ratios);
      }
    }
  }

 private:
  static constexpr int kBand = 16;
  // Mantissas are made normal once a chunk. A step moves two of them apart by less than 2^4.
  static constexpr int kNegligibleLead = N::kNegligible + 4 * W;
  // Adding this to a whole number of octaves leaves that number in the low bits.
  static constexpr double kRounder = 0x1.8p52 * kDigitScale;

  struct Terms {
    Real first, second;
  };
  struct Leads {  // of one term's exponent over the other's, in a slot's two sums
    Real previous_over_blank, label_over_others;
  };

  // The mantissas of a sum's two terms, when both have the larger exponent. `lead` is a's exponent
  // less b's, or NaN if both are -inf.
  static XB_INLINE Terms aligned(Real a, Real b, Real lead) {
    const Real most = N::all(kNegligibleLead * kDigitScale);
    const Int shift = N::to_exponent_field(N::bits(N::min(N::max(lead, -most), most) + kRounder));
    using Words = Lanes<float>::Int;  // AVX2 has no maximum of longer integers
    const Int ahead = Int(Lanes<float>::max(Words(shift), Words{}));
    return {N::from_bits(N::bits(a) + (shift - ahead)), N::from_bits(N::bits(b) - ahead)};
  }

  // Makes a mantissa normal, and returns what its last digit gains by that.
  static XB_INLINE Real take_octaves(Real& mantissa) {
    const Int biased = Int(N::Unsigned(N::bits(mantissa)) >> N::kMantissaBits);
    mantissa = normalized<N>({mantissa, Int{}}).mantissa;
    return N::from_bits(biased | N::bits(N::all(kRounder))) - (kRounder + N::kBias * kDigitScale);
  }

  // Calls visit(p) for the planes of the digits, from the largest down.
  template <int kPlanes, class Visit>
  static XB_INLINE void for_digits(ptrdiff_t planes, Visit visit) {
    if constexpr (kPlanes) {
      XB_UNROLL for (int p = 1; p < kPlanes; ++p) visit(p);
    } else {
      for (ptrdiff_t p = 1; p < planes; ++p) visit(p);
    }
  }

  template <int kPlanes>  // or 0 for any number
  void advance(WideTable table, int blank, Range range, Range band, int steps, Ratios* ratios) {
    const ptrdiff_t planes = kPlanes ? kPlanes : this->planes;
    for (int f = 0; f < steps; ++f) {
      Real of_blank[1 + Digits::kMost];
      for (int p = 0; p < planes; ++p) {
        of_blank[p] = N::all(table.planes[p * table.columns + blank][f]);
      }
      const Real* const row = tiles_ + f * band.size();
      const ptrdiff_t place = ptrdiff_t(f) * range.size() + (band.first - range.first);
      pass_edge(range, band, planes, f);
      // One loop for both would be a chain too long to overlap the next.
      advance_digits<kPlanes>(band, of_blank, row);
      advance_mantissas(band, planes, *of_blank, row, ratios ? ratios + place : nullptr);
    }
    for (int k = band.first; k < band.end; ++k) {
      Slots* const now = slots + k * planes;
      now[planes - 1].blank += take_octaves(now->blank);
      now[planes - 1].label += take_octaves(now->label);
    }
    pass_edge(range, band, planes, steps);
  }

  // The band on the left is ahead. This sets its last labels to what they were after `steps` steps,
  // and keeps the same of this band for the next one.
  XB_INLINE void pass_edge(Range range, Range band, ptrdiff_t planes, int steps) {
    Real* const edge = edges_ + steps * planes;
    Slots* const left = slots + (band.first - 1) * planes;
    const Slots* const last = slots + (band.end - 1) * planes;
    for (int p = 0; band.first > range.first && p < planes; ++p) left[p].label = edge[p];
    for (int p = 0; band.end < range.end && p < planes; ++p) edge[p] = last[p].label;
  }

  // These two go from the right, so that each vector's left neighbour still holds the frame before.
  template <int kPlanes>
  XB_INLINE void advance_digits(Range range, const Real* of_blank, const Real* row) {
    const ptrdiff_t width = range.size(), planes = kPlanes ? kPlanes : this->planes;
    Slots* const cells = slots + range.first * planes;
    const Int* const repeat = repeats + range.first;
    Leads* const leads = leads_;
    Real others[1 + Digits::kMost];
    for (ptrdiff_t k = width - 1; k >= 0; --k) {
      Slots* const now = cells + k * planes;
      const Slots* const left = now - planes;
      // Each sum compares its terms' digits, and then takes those of the larger.
      const Real none = -Real{};  // adding to -0 takes no instruction, but adding to 0 does
      Real previous_over_blank = none, label_over_others = none;
      for_digits<kPlanes>(planes, [&](ptrdiff_t p) {
        others[p] = N::left_neighbours(left[p].label, now[p].label);
        previous_over_blank += others[p] - now[p].blank;
      });
      const Int enters = previous_over_blank > 0, skips = enters & ~repeat[k];
      for_digits<kPlanes>(planes, [&](ptrdiff_t p) {
        const Real previous = others[p], blank = now[p].blank;
        now[p].blank = N::select(enters, previous, blank) + of_blank[p];
        others[p] = N::select(skips, previous, blank);
        label_over_others += now[p].label - others[p];
      });
      const Int stays = label_over_others > 0;
      for_digits<kPlanes>(planes, [&](ptrdiff_t p) {
        now[p].label = N::select(stays, now[p].label, others[p]) + row[p * width * W + k];
      });
      leads[k] = {previous_over_blank, label_over_others};
    }
  }

  XB_INLINE void advance_mantissas(Range range, ptrdiff_t planes, Real of_blank, const Real* row,
                                   Ratios* ratios) {
    Slots* const cells = slots + range.first * planes;
    const Int* const repeat = repeats + range.first;
    const Leads* const leads = leads_;
    for (ptrdiff_t k = range.size() - 1; k >= 0; --k) {
      Slots* const now = cells + k * planes;
      const Real previous = N::left_neighbours(now[-planes].label, now->label);
      const auto [entered, waited] = aligned(previous, now->blank, leads[k].previous_over_blank);
      const Real others = N::select(repeat[k], now->blank, entered + waited);
      const auto [stayed, arrived] = aligned(now->label, others, leads[k].label_over_others);
      if (ratios) ratios[k] = {entered / waited, stayed / arrived};
      *now = {(entered + waited) * of_blank, (stayed + arrived) * row[k]};
    }
  }

  int huge_count_;
  Slots* zeros_;
  Leads* leads_;
  Real* tiles_;  // one for each plane of a table
  Real* edges_;  // by step, then by plane
};

// The columns are always the target's classes, and the softmax runs along each frame.
//
// It takes an utterance that has NaN or no alignment, a frame whose largest logit is beyond 16,000
// in size (500,000 in float64), or a loss beyond 22,000 (700,000), as where every alignment crosses
// such a mask. A mask that an alignment can avoid keeps the fast kernel.
template <class R>
class WideEmissions : public Frames<R> {
  XB_USING_FRAMES;

 public:
  using N = Lanes<double>;
  using Real = N::Real;
  using Int = N::Int;
  static constexpr int W = N::kWidth;
  static constexpr bool kCanBeDense = false;

  void reserve(Arena& arena, int max_columns, int planes, int chunks, int kept_chunks) {
    kept_chunks_ = kept_chunks;
    planes_ = planes;
    tables_ = arena.take<Real>(size_t(kept_chunks) * max_columns * planes);
    softmaxes_ = arena.take<Softmax>(chunks);
  }

  // Makes the chunk's table. False if a frame's probabilities are undefined.
  bool compute(int chunk) {
    const Real reference = tabulate(chunk);
    Softmax& softmax = softmaxes_[chunk];
    softmax.confident_peak = N::all(__builtin_nan(""));
    for (int f = 0, frame = chunk * W; f < W && frame < frames_; ++f, ++frame) {
      const auto sum = this->start_row(frame, RowSoftmax<R>::relative_total);
      if (sum.total != sum.total || reference[f] != reference[f]) return false;
      if (sum.rest > 0) softmax.confident_peak[f] = shift_;
      softmax.of_others[f] = sum.rest / sum.total;
      const double log_total = sum.rest > 0 ? __builtin_log1p(sum.rest) : __builtin_log(sum.total);
      this->offset += (shift_ - reference[f]) + log_total;
    }
    return true;
  }

  // Returns the logit that each frame's probabilities are relative to; NaN if one is NaN or +inf.
  // Under a softmax it is the target's best, so that the loss is a sum of positive parts.
  Real tabulate(int chunk) {
    const size_t count = columns_.count;
    Real* const planes = table_of(chunk);
    const R* rows[W];
    find_rows(chunk, rows);
    const Int real = real_lanes(chunk);
    const Real nothing = N::all(-__builtin_inf());
    Real reference = nothing;
    Int undefined = {};
    for (size_t u = 0; u < count; ++u) {
      const Real x = planes[u] = N::where(real, N::across(rows, columns_.classes[u]));
      reference = N::max(x, reference);
      undefined |= ~(x < -nothing);
    }
    reference = utterance_->normalize ? N::where(reference > nothing, reference) : Real{};

    const int digits = planes_ - 1;
    const double* const rounders = utterance_->digits->rounders;
    Real of_base[Digits::kMost];
    Remainder base = in_octaves(-reference);
    for (int d = 0; d < digits; ++d) of_base[d] = base.take_digit(rounders[d]);
    for (size_t u = 0; u < count; ++u) {
      const Int possible = planes[u] > nothing;
      Remainder octaves = in_octaves(N::where(possible, planes[u]));
      Real* digit = planes + count + u;
      *digit = N::select(possible, octaves.take_digit(*rounders) + *of_base, nothing);
      for (int d = 1; d < digits; ++d) {
        *(digit += count) = octaves.take_digit(rounders[d]) + of_base[d];
      }
      planes[u] = (octaves.sum() + base.sum()) * (Exponential<double>::kLn2 / kDigitScale);
    }
    Exponential<double>(Real{}).apply_in_range(planes, planes, count);
    return N::select(undefined, N::all(__builtin_nan("")), reference);
  }

  WideTable table(int chunk) const { return {table_of(chunk), size_t(columns_.count)}; }

  // As in Emissions, where the best class of a confident frame is explained.
  void write_gradient(int chunk, Real* posteriors, double least) {
    const R* scores[W];
    R* rows[W];
    find_rows(chunk, scores);
    find_rows(chunk, rows);
    const Int real = real_lanes(chunk), subtracts = N::splat(utterance_->with_softmax ? -1 : 0);
    const Softmax& softmax = softmaxes_[chunk];
    const R weight = weight_;
    Real others = {};
    Int best = N::splat(-1);
    for (int u = 0; u < columns_.count; ++u) {
      const Real posterior = posteriors[u];
      posteriors[u] = Real{};
      if (!N::any(real & (posterior > least))) continue;
      const ptrdiff_t v = columns_.classes[u];
      const Real x = N::across(scores, v);
      const Int counts = real & (posterior > least) & (x > -__builtin_inf());
      const Int is_best = counts & subtracts & (x == softmax.confident_peak);
      const Real amount = N::where(counts & ~is_best, posterior);
      best = is_best < 0 ? N::splat(v) : best;
      others += amount;
      XB_UNROLL for (int f = 0; f < W; ++f)
        rows[f][v] -= R(amount[f]) * weight;
    }
    for (int f = 0; f < W; ++f) {
      if (best[f] >= 0) rows[f][best[f]] = R(others[f] - softmax.of_others[f]) * weight;
    }
  }

 private:
  struct Softmax {        // of a chunk's frames
    Real confident_peak;  // NaN unless the frame is confident
    Real of_others;
  };

  XB_INLINE Int real_lanes(int chunk) const { return N::indices() < double(frames_ - chunk * W); }

  // For float32 this has 29 bits, so that its product with a logit fits a double. It is off by
  // 1e-9, like a temperature: too little to show in float32.
  static constexpr double kLog2E = sizeof(R) == 4 ? 0x1.7154765p0 : Exponential<double>::kLog2E;

  Real* table_of(int chunk) const {
    return tables_ + size_t(chunk % kept_chunks_) * columns_.count * planes_;
  }

  // A number of octaves times kDigitScale, less the digits that were taken from it.
  struct Remainder {
    Real product, error;  // a float32 logit's product has no error

    XB_INLINE Real sum() const { return sizeof(R) == 4 ? product : product + error; }
    XB_INLINE Real take_digit(double rounder) {
      const Real digit = (product + rounder) - rounder;
      product -= digit;
      if constexpr (sizeof(R) == 4) return digit;
      const Real more = (error + rounder) - rounder;
      error -= more;
      return digit + more;
    }
  };

  // x * kLog2E, exactly, or x itself if it is huge.
  XB_INLINE Remainder in_octaves(Real x) const {
    const Int huge = N::max(x, -x) >= utterance_->digits->huge;
    const Real factor = N::select(huge, N::all(kDigitScale), N::all(kLog2E * kDigitScale));
    Remainder octaves = {x * factor};
    XB_UNROLL for (int f = 0; sizeof(R) == 8 && f < W; ++f)
      octaves.error[f] = __builtin_fma(x[f], factor[f], -octaves.product[f]);
    return octaves;
  }

  int kept_chunks_, planes_;
  Real* tables_;
  Softmax* softmaxes_;
};
