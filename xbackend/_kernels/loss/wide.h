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
    leads_ = arena.take<Leads>(vectors);
    tiles_ = arena.take<Real>(size_t(vectors) * W * planes);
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

  void advance(WideTable table, int blank, Range range, int steps, Ratios* ratios) {
    for (ptrdiff_t p = 0; p < planes; ++p) {
      spread(table.planes + p * table.columns, range, tiles_ + p * range.size() * W);
    }
    // The planes of a few masks stay in registers if their number is a constant.
    switch (planes) {
      case 2: return advance<2>(table, blank, range, steps, ratios);
      case 3: return advance<3>(table, blank, range, steps, ratios);
      case 4: return advance<4>(table, blank, range, steps, ratios);
      case 5: return advance<5>(table, blank, range, steps, ratios);
      default: return advance<0>(table, blank, range, steps, ratios);
    }
  }

 private:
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
    const Real most = N::all(N::kNegligible * kDigitScale);
    lead = N::min(N::max(lead, -most), most);
    const Real behind = N::min(lead, Real{});
    return {shifted<N>(a, N::bits(behind + kRounder)),
            shifted<N>(b, N::bits((behind - lead) + kRounder))};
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

  // One loop for both the digits and the mantissas would be a chain too long to overlap the next.
  template <int kPlanes>  // or 0 for any number
  void advance(WideTable table, int blank, Range range, int steps, Ratios* ratios) {
    const ptrdiff_t width = range.size(), planes = kPlanes ? kPlanes : this->planes;
    for (int f = 0; f < steps; ++f) {
      Real of_blank[1 + Digits::kMost];
      for (int p = 0; p < planes; ++p) {
        of_blank[p] = N::all(table.planes[p * table.columns + blank][f]);
      }
      const Real* const row = tiles_ + f * width;
      advance_digits<kPlanes>(range, of_blank, row);
      advance_mantissas(range, planes, *of_blank, row, ratios ? ratios + f * width : nullptr);
    }
  }

  // These two go from the right, so that each vector's left neighbour still holds the frame before.
  template <int kPlanes>
  XB_INLINE void advance_digits(Range range, const Real* of_blank, const Real* row) {
    const ptrdiff_t width = range.size(), planes = kPlanes ? kPlanes : this->planes;
    Slots* const cells = slots + range.first * planes;
    const Int* const repeat = repeats + range.first;
    Leads* const leads = leads_;
    Real previous[1 + Digits::kMost];
    for (ptrdiff_t k = width - 1; k >= 0; --k) {
      Slots* const now = cells + k * planes;
      const Slots* const left = now - planes;
      // One pass over the digits compares the terms of both sums.
      const Real none = -Real{};  // adding to -0 takes no instruction, but adding to 0 does
      Real previous_over_blank = none, label_over_blank = none, label_over_previous = none;
      for_digits<kPlanes>(planes, [&](ptrdiff_t p) {
        previous[p] = N::left_neighbours(left[p].label, now[p].label);
        previous_over_blank += previous[p] - now[p].blank;
        label_over_blank += now[p].label - now[p].blank;
        label_over_previous += now[p].label - previous[p];
      });
      const Int enters = previous_over_blank > 0, skips = enters & ~repeat[k];
      const Real label_over_others = N::select(skips, label_over_previous, label_over_blank);
      const Int stays = label_over_others > 0;
      leads[k] = {previous_over_blank, label_over_others};

      // A second pass gives each sum the digits of its larger term.
      for_digits<kPlanes>(planes, [&](ptrdiff_t p) {
        const Real of_others = N::select(skips, previous[p], now[p].blank);
        now[p] = {N::select(enters, previous[p], now[p].blank) + of_blank[p],
                  N::select(stays, now[p].label, of_others) + row[p * width * W + k]};
      });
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
      Real blank = (entered + waited) * of_blank, label = (stayed + arrived) * row[k];
      now[planes - 1].blank += take_octaves(blank);
      now[planes - 1].label += take_octaves(label);
      *now = {blank, label};
    }
  }

  int huge_count_;
  Slots* zeros_;
  Leads* leads_;
  Real* tiles_;  // one for each plane of a table
};

// The columns are always the target's classes, and the softmax runs along each frame.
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
