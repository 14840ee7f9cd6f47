// The CTC recursions over one chunk of frames. Slot i holds two states: label i, and the blank
// before it. With p the frame's probabilities, their forward variables are
//
//   blank'[i] = p(blank)   * (blank[i] + label[i-1])
//   label'[i] = p(label i) * (label[i] + blank[i] + label[i-1])
//
// where the last term is left out if label i repeats label i-1. Each addition can record the ratio
// of its terms, which gives each term's share s of the sum to full precision, however near to 0
// or 1. The posterior g then flows back with no probability to look up:
//
//   g(state) = sum over its successors of s(state, successor) * g'(successor)

// The way back, and all else that does not depend on how forward variables are held.
template <class R>
struct Lattice {
  using N = Lanes<R>;
  using Real = typename N::Real;
  using Int = typename N::Int;
  static constexpr int W = N::kWidth;

  struct Ratios {
    Real entered;  // the previous label's term of the blank's sum, over the blank's own
    Real stayed;   // the label's own term of its sum, over the other terms
  };
  struct Posteriors {
    Real blank, label;
  };

  int vectors;
  int32_t* columns;  // each label's column in a table
  Int* repeats;      // set where a label equals the one before, so that the blank is compulsory
  Posteriors* posteriors;
  Real* tile;  // a number per frame of a chunk and slot of a range
  R least;     // a posterior up to this is left out

  void reserve(Arena& arena, const Utterance& utterance) {
    vectors = utterance.label_count / W + 1;
    columns = arena.take<int32_t>(size_t(vectors) * W);
    repeats = arena.take<Int>(vectors);
    posteriors = arena.take<Posteriors>(vectors);
    tile = arena.take<Real>(size_t(vectors) * W);
  }

  XB_INLINE void clear_posteriors(int k) { posteriors[k] = {Real{}, Real{}}; }

  // Makes the posteriors sum to 1, which rounding would otherwise let drift.
  XB_INLINE void normalize_posteriors(Range range) {
    Real sum = {};
    for (int k = range.first; k < range.end; ++k) sum += posteriors[k].blank + posteriors[k].label;
    const R factor = 1 / N::sum(sum);
    for (int k = range.first; k < range.end; ++k) {
      posteriors[k] = {posteriors[k].blank * factor, posteriors[k].label * factor};
    }
  }

  // Undoes `steps` frames whose ratios were recorded over `recorded`, and adds their posteriors to
  // `sums`, by column. Returns the range outside which the posterior is now negligible.
  Range propagate_back(const Ratios* ratios, Range recorded, Range live, int steps, int blank,
                       Real* sums) {
    if (live.first > 0) clear_posteriors(--live.first);
    Range range = live.within(recorded);
    const ptrdiff_t width = range.size();
    Posteriors* const cells = posteriors + range.first;
    const Int* const repeat = repeats + range.first;
    Real blanks[W], left = {};
    for (int f = steps; f < W; ++f) blanks[f] = Real{};
    Real* const rows = tile;
    for (ptrdiff_t i = steps * width; i < W * width; ++i) rows[i] = Real{};
    for (int f = steps - 1; f >= 0; --f) {
      const Ratios* const ratio = ratios + f * recorded.size() + (range.first - recorded.first);
      Real* const row = rows + f * width;
      Real blank_sum = {};
      left = Real{};
      for (ptrdiff_t k = width - 1; k >= 0; --k) {
        const Posteriors now = cells[k];
        row[k] = now.label;
        blank_sum += now.blank;
        const Real from_others = 1 / (1 + ratio[k].stayed), from_blank = 1 / (1 + ratio[k].entered);
        const Real stayed = now.label * (ratio[k].stayed * from_others);
        const Real arrived = now.label * from_others;
        const Real in_blanks_sum = now.blank + N::where(~repeat[k], arrived);
        const Real entered = in_blanks_sum * (ratio[k].entered * from_blank);
        cells[k] = {N::multiply_add(in_blanks_sum, from_blank, N::where(repeat[k], arrived)),
                    stayed + N::right_neighbours(entered, left)};
        left = entered;
      }
      blanks[f] = blank_sum;
    }
    collect(range, sums);
    sums[blank] += N::sums(blanks);
    if (range.first > 0) posteriors[--range.first] = {Real{}, N::right_neighbours(Real{}, left)};
    return trimmed(range);
  }

  Range trimmed(Range range) const {
    return range.trimmed(
        [&](int k) { return !N::any(posteriors[k].blank + posteriors[k].label > least); });
  }

 protected:
  // From a vector per column to a row per frame.
  template <class V>
  XB_INLINE void spread(const V* table, Range range, V* rows) const {
    const ptrdiff_t width = range.size();
    const int32_t* column = columns + range.first * W;
    for (ptrdiff_t k = 0; k < width; ++k, column += W) {
      Real block[W];
      XB_UNROLL for (int i = 0; i < W; ++i)
        block[i] = (Real)table[column[i]];
      N::transpose(block);
      XB_UNROLL for (int f = 0; f < W; ++f)
        rows[f * width + k] = (V)block[f];
    }
  }

  XB_INLINE void collect(Range range, Real* sums) const {
    const ptrdiff_t width = range.size();
    const int32_t* column = columns + range.first * W;
    const Real* const rows = tile;
    for (ptrdiff_t k = 0; k < width; ++k, column += W) {
      Real block[W];
      XB_UNROLL for (int f = 0; f < W; ++f)
        block[f] = rows[f * width + k];
      N::transpose(block);
      XB_UNROLL for (int i = 0; i < W; ++i)
        sums[column[i]] += block[i];
    }
  }
};

// Forward variables as a mantissa and an integer exponent.
template <class R>
struct ScaledLattice : Lattice<R> {
  using Base = Lattice<R>;
  using typename Base::N, typename Base::Real, typename Base::Int, typename Base::Ratios;
  using Base::W, Base::vectors, Base::repeats, Base::tile, Base::spread;
  using Table = typename Emissions<R>::Table;
  using Number = Scaled<N>;
  static constexpr bool kFinal = false;  // what it cannot resolve goes to a wide lattice
  static constexpr int planes = 1;       // of `slots` and of a table, as in a wide lattice
  static constexpr size_t kRecordBytes = 256 << 10;  // ratios that stay in the second-level cache

  struct Slots {
    Number blank, label;
  };
  // The probability of the paths through one state.
  struct Paths {
    R mantissa;
    typename N::Integer exponent;

    static XB_INLINE Paths none() { return {1, N::kZero}; }
    XB_INLINE bool exist() const { return exponent >= N::kZero / 2; }
    XB_INLINE double octaves_over(Paths other) const { return exponent - other.exponent; }
    // The logarithm of 2^(exponent + octaves).
    double log_of_power(int octaves) const {
      return (double(exponent) + octaves) * Exponential<double>::kLn2;
    }
  };

  Slots* slots;
  Int* exponent_tile;

  void reserve(Arena& arena, const Utterance& utterance) {
    Base::reserve(arena, utterance);
    slots = arena.take<Slots>(vectors);
    exponent_tile = arena.take<Int>(size_t(vectors) * W);
  }

  static XB_INLINE Number zero() { return {N::all(1), N::splat(N::kZero)}; }

  // The product of a state of slot i, and the same state of slot j in the other lattice.
  XB_INLINE Paths meet(Number Slots::*state, unsigned i, const ScaledLattice& other,
                       unsigned j) const {
    const Number &a = slots[i / W].*state, &b = other.slots[j / W].*state;
    return {a.mantissa[i % W] * b.mantissa[j % W], a.exponent[i % W] + b.exponent[j % W]};
  }

  // The state before the first frame.
  void reset() {
    for (int k = 0; k < vectors; ++k) slots[k] = {zero(), zero()};
    slots[0].blank.exponent[0] = 0;
  }

  // A frame lowers an exponent by less than 2^7. Doing this now and then keeps them from wrapping.
  void floor_exponents() {
    for (int k = 0; k < vectors; ++k) {
      for (Int* exponent : {&slots[k].blank.exponent, &slots[k].label.exponent}) {
        *exponent = N::max(*exponent, N::splat(N::kZero));
      }
    }
  }

  // Takes `steps` frames. `ratios`, unless null, receives steps * range.size() entries.
  void advance(Table table, int blank, Range range, int steps, Ratios* ratios) {
    spread(table.probabilities, range, tile);
    if (table.exponents) {
      spread(table.exponents, range, exponent_tile);
      if (ratios) advance<true, true>(table, blank, range, steps, ratios);
      else advance<true, false>(table, blank, range, steps, ratios);
    } else {
      if (ratios) advance<false, true>(table, blank, range, steps, ratios);
      else advance<false, false>(table, blank, range, steps, ratios);
    }
  }

 private:
  template <bool kExponents, bool kRecord>
  void advance(Table table, int blank, Range range, int steps, Ratios* ratios) {
    const ptrdiff_t width = range.size();
    Slots* const cells = slots + range.first;
    const Int* const repeat = repeats + range.first;
    // The edge is stale after the first frame, but then reaches only slots that no longer matter.
    const Scaled<N> edge = range.first ? cells[-1].label : zero();
    for (int f = 0; f < steps; ++f) {
      const Real* const row = tile + f * width;
      const Int* const exponent_row = exponent_tile + f * width;
      const Real blank_probability = N::all(table.probabilities[blank][f]);
      const Int blank_exponent = N::splat(kExponents ? table.exponents[blank][f] : 0);
      Scaled<N> before = edge;
      for (ptrdiff_t k = 0; k < width; ++k) {
        const Slots now = cells[k];
        const Scaled<N> previous = {N::left_neighbours(before.mantissa, now.label.mantissa),
                                    N::left_neighbours(before.exponent, now.label.exponent)};
        before = now.label;
        Real entered, stayed;
        const Scaled<N> to_blank = add<1>(previous, now.blank, entered);
        const Scaled<N> source = {repeat[k] < 0 ? now.blank.mantissa : to_blank.mantissa,
                                  repeat[k] < 0 ? now.blank.exponent : to_blank.exponent};
        const Scaled<N> to_label = add<2>(now.label, source, stayed);
        if (kRecord) *ratios++ = {entered / now.blank.mantissa, stayed / source.mantissa};
        if (kExponents) {
          cells[k] = {multiply<N>(to_blank, {blank_probability, blank_exponent}),
                      multiply<N>(to_label, {row[k], exponent_row[k]})};
        } else {
          cells[k] = {normalized<N>({to_blank.mantissa * blank_probability, to_blank.exponent}),
                      normalized<N>({to_label.mantissa * row[k], to_label.exponent})};
        }
      }
    }
  }
};
