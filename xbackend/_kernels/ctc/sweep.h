// The sweep over half of an utterance: in from its end of the recording to the middle, and then out
// again. The second half is the first half's problem with the frames and the labels reversed.
//
// A small lattice records its ratios on the way in. A large one saves its state once per segment of
// chunks, and on the way out recomputes each segment only around the slots that have a posterior.

template <class L, class E>  // a lattice, and the emissions that feed it
class alignas(kAlignment) Sweep {  // aligned, so that two threads share no cache line
 public:
  using Real = typename L::Real;
  static constexpr int W = L::W;

  L lattice;
  E emissions;
  bool in_range;

  // `steps` is `frames`, or one more to end with a step that emits nothing.
  void reserve(Arena& arena, const Utterance& utterance, int max_columns, int frames, int steps) {
    lattice.reserve(arena, utterance);
    frames_ = frames;
    steps_ = steps;
    slack_ = utterance.frames - utterance.label_count;
    chunks_ = divide_up(steps, W);
    wants_gradient_ = utterance.gradient;
    if (!wants_gradient_) return emissions.reserve(arena, max_columns, lattice.planes, chunks_, 1);

    const size_t vectors = lattice.vectors, planes = lattice.planes, chunks = chunks_;
    const size_t chunk_of_ratios = vectors * W * sizeof(typename L::Ratios);
    keeps_tables_ = chunks * max_columns * planes * sizeof(Real) <= kTableBytes;
    records_ = keeps_tables_ && chunks * chunk_of_ratios <= L::kRecordBytes;
    segment_ = records_ ? chunks_ : divide_up(kSegmentFrames, W);
    while (!records_ && size_t(segment_) * segment_ * W < 2 * chunks &&
           chunks / segment_ * state_size() * sizeof(typename L::Slots) > kSavedBytes) {
      segment_ *= 2;
    }
    emissions.reserve(arena, max_columns, planes, chunks_, keeps_tables_ ? chunks_ : segment_);
    sums_ = arena.take<Real>(max_columns);
    recorded_ = arena.take<Recorded>(segment_);
    const size_t segments = records_ ? 0 : divide_up(chunks_, segment_);
    saved_ = arena.take<typename L::Slots>(segments * state_size());
    ratios_ = arena.take<typename L::Ratios>(vectors * W * segment_);
  }

  void sweep_in(const Utterance& utterance, const Columns& columns, bool reversed) {
    emissions.start(utterance, columns, frames_, reversed);
    columns_ = columns;
    lattice.reset();
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      in_range = emissions.compute(chunk);
      if (!in_range) return;
      if (chunk % 4096 == 4095) lattice.floor_exponents();
      if (wants_gradient_ && !records_ && chunk % segment_ == 0) {
        copy_state(lattice.slots, saved(chunk), needed(chunk, {0, lattice.vectors}));
      }
      advance(chunk, reachable(chunk), wants_gradient_ && records_);
    }
  }

  // Starts from lattice.posteriors, those of the last step.
  void sweep_out() {
    for (int u = 0; u < columns_.count; ++u) sums_[u] = Real{};
    lattice.normalize_posteriors({0, lattice.vectors});
    Range live = lattice.trimmed({0, lattice.vectors});
    for (int end = chunks_; end > 0;) {
      const int first = (end - 1) / segment_ * segment_;
      if (!records_) recompute(first, end, live);
      for (; end > first; --end) {
        const Recorded& recorded = recorded_[end - 1 - first];
        live = lattice.propagate_back(recorded.ratios, recorded.range, live, steps_in(end - 1),
                                      columns_.blank, sums_);
        lattice.normalize_posteriors(live);
        emissions.write_gradient(end - 1, sums_, lattice.least);
      }
    }
  }

 private:
  static constexpr size_t kTableBytes = 4 << 20;  // beyond this, tables are made again
  static constexpr size_t kSavedBytes = 2 << 20;  // beyond this, segments grow
  static constexpr int kSegmentFrames = 32;

  struct Recorded {
    Range range;
    typename L::Ratios* ratios;
  };

  XB_INLINE int steps_in(int chunk) const { return smaller(W, steps_ - chunk * W); }

  // The slots that a path can have reached, and from which it can still reach the end.
  XB_INLINE Range reachable(int chunk) const {
    return {larger(0, chunk * W - slack_) / W, smaller(chunk + 1, lattice.vectors)};
  }

  // The part of `range` that the segment which starts at `chunk` can read.
  Range needed(int chunk, Range range) const {
    return range.within(
        {larger(0, reachable(chunk).first - 1), reachable(chunk + segment_ - 1).end});
  }

  size_t state_size() const { return size_t(lattice.vectors) * lattice.planes; }

  typename L::Slots* saved(int chunk) const { return saved_ + chunk / segment_ * state_size(); }

  void copy_state(const typename L::Slots* from, typename L::Slots* to, Range range) const {
    const ptrdiff_t planes = lattice.planes;
    for (ptrdiff_t i = range.first * planes; i < range.end * planes; ++i) to[i] = from[i];
  }

  void advance(int chunk, Range range, bool record) {
    typename L::Ratios* ratios = nullptr;
    if (record) {
      Recorded* const entry = recorded_ + chunk % segment_;
      ratios = entry == recorded_ ? ratios_ : entry[-1].ratios + entry[-1].range.size() * W;
      *entry = {range, ratios};
    }
    lattice.advance(emissions.table(chunk), columns_.blank, range, steps_in(chunk), ratios);
  }

  // A path moves one slot per frame at most, so each earlier chunk needs one more vector.
  void recompute(int first, int end, Range live) {
    const Range sources = {live.first - (end - first) - 1, live.end};
    copy_state(saved(first), lattice.slots, needed(first, sources));
    for (int chunk = first; chunk < end; ++chunk) {
      if (!keeps_tables_) emissions.tabulate(chunk);
      advance(chunk, reachable(chunk).within({live.first - (end - chunk), live.end}), true);
    }
  }

  Columns columns_;
  int frames_, steps_, slack_, chunks_, segment_;
  bool wants_gradient_, records_, keeps_tables_;
  Real* sums_;
  Recorded* recorded_;
  typename L::Slots* saved_;
  typename L::Ratios* ratios_;
};
