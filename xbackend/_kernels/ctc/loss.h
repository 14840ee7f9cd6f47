// The loss and gradient of one utterance, from two sweeps that meet on a middle frame m:
//
//   P = sum over states s of alpha[m][s] * beta[m][s]      loss = -log P
//   g[m][s] = alpha[m][s] * beta[m][s] / P                 gradient[t][v] = p[t][v] - g[t][v]
//
// g[t][v] sums the states of class v. The split does not depend on the number of threads, so
// neither does any rounding.
//
// A probability is a float mantissa with an integer exponent, so the lattice needs no exp or log
// and keeps its relative precision at any length. Posteriors below 2^-32 are dropped, or below
// 2^-68 in float64; where the loss is small, those up to 2^22 times smaller are kept. Where one
// class has over 15/16 of a frame's probability, its gradient is minus the sum of the others',
// since subtracting two numbers near 1 would lose it. The gradient is written with the loss, and an
// incoming gradient other than 1 costs one more pass over it.

template <class L, class E>  // a lattice, and the emissions that feed it
class Loss {
 public:
  static size_t workspace_bytes(const Utterance& utterance) {
    Arena arena{nullptr};
    arena.take<Loss>(1);
    Loss().reserve(arena, utterance);
    return arena.used;
  }

  static void prepare(const Utterance& utterance, char* workspace) {
    Arena arena{workspace};
    Loss& loss = *new (arena.take<Loss>(1)) Loss;
    loss.reserve(arena, utterance);
    loss.assign_columns();
    if constexpr (!L::kFinal) loss.is_hopeless_ = E::masks_a_label(utterance);
  }

  static void sweep_in(char* workspace, int half) {
    Loss& loss = *reinterpret_cast<Loss*>(workspace);
    if (!loss.is_hopeless_) loss.halves_[half].sweep_in(loss.utterance_, loss.columns_, half);
  }

  static double join(char* workspace) { return reinterpret_cast<Loss*>(workspace)->join_halves(); }

  static void sweep_out(char* workspace, int half) {
    Loss& loss = *reinterpret_cast<Loss*>(workspace);
    if (loss.has_paths_) loss.halves_[half].sweep_out();
    else if (L::kFinal) loss.halves_[half].emissions.fill_gradient(loss.in_range() ? 0 : NAN);
  }

 private:
  using N = typename L::N;
  using Paths = typename L::Paths;
  using R = decltype(Paths::mantissa);
  static constexpr int W = N::kWidth;

  void reserve(Arena& arena, const Utterance& utterance) {
    utterance_ = utterance;
    const int classes = utterance.classes, frames = utterance.frames;
    columns_.dense = E::kCanBeDense && Columns::can_be_dense(utterance);
    const int max_columns = columns_.dense ? classes : smaller(classes, utterance.label_count + 1);
    columns_.classes = arena.take<int32_t>(max_columns);
    column_of_ = arena.take<int32_t>(columns_.dense ? 0 : classes);
    first_frames_ = smaller(frames, larger(1, (frames + W) / (2 * W)) * W);
    const int rest = frames - first_frames_;
    halves_[0].reserve(arena, utterance, max_columns, first_frames_, first_frames_);
    halves_[1].reserve(arena, utterance, max_columns, rest, rest + 1);
  }

  void assign_columns() {
    const int count = utterance_.label_count;
    int32_t* const forward = halves_[0].lattice.columns;
    if (columns_.dense) {
      columns_.count = utterance_.classes;
      columns_.blank = utterance_.blank;
      for (int i = 0; i < count; ++i) forward[i] = utterance_.labels[i];
    } else {
      columns_.count = 1;
      columns_.blank = 0;
      columns_.classes[0] = utterance_.blank;
      for (int i = 0; i < count; ++i) column_of_[utterance_.labels[i]] = 0;
      for (int i = 0; i < count; ++i) {
        int32_t& column = column_of_[utterance_.labels[i]];
        if (!column) columns_.classes[column = columns_.count++] = utterance_.labels[i];
        forward[i] = column;
      }
    }
    for (int i = 0; i < count; ++i) halves_[1].lattice.columns[i] = forward[count - 1 - i];
    for (Sweep<L, E>& half : halves_) {
      L& lattice = half.lattice;
      for (int i = count; i < lattice.vectors * W; ++i) lattice.columns[i] = columns_.blank;
      for (int k = 0; k < lattice.vectors; ++k) lattice.repeats[k] = typename N::Int{};
      for (int i = 1; i < count; ++i) {
        if (lattice.columns[i] == lattice.columns[i - 1]) lattice.repeats[i / W][i % W] = -1;
      }
    }
  }

  // Calls visit(paths, first half's posterior, second half's) for each state of the middle frame.
  template <class Visit>
  XB_INLINE void for_middle_states(Visit visit) {
    L& ahead = halves_[0].lattice;
    L& behind = halves_[1].lattice;
    const int count = utterance_.label_count;
    const int first = count - (utterance_.frames - first_frames_) - 1;
    const auto meet = [&](auto state, auto posterior, unsigned i, unsigned j) {
      visit(ahead.meet(state, i, behind, j),
            reinterpret_cast<R*>(&(ahead.posteriors[i / W].*posterior)) + i % W,
            reinterpret_cast<R*>(&(behind.posteriors[j / W].*posterior)) + j % W);
    };
    using Slots = typename L::Slots;
    using Posteriors = typename L::Posteriors;
    for (int i = larger(0, first + 1); i < smaller(count + 1, first_frames_); ++i) {
      meet(&Slots::blank, &Posteriors::blank, i, count - i);
    }
    for (int i = larger(0, first); i < smaller(count, first_frames_); ++i) {
      meet(&Slots::label, &Posteriors::label, i, count - 1 - i);
    }
  }

  bool in_range() const { return !is_hopeless_ && halves_[0].in_range && halves_[1].in_range; }

  double join_halves() {
    has_paths_ = false;
    if (!in_range()) return L::kFinal ? NAN : kUnresolved;
    Paths top = Paths::none();
    for_middle_states([&](const Paths& paths, R*, R*) {
      if (paths.octaves_over(top) > 0) top = paths;
    });
    if (!top.exist()) return L::kFinal ? HUGE_VAL : kUnresolved;
    for (Sweep<L, E>& half : halves_) {
      for (int k = 0; k < half.lattice.vectors; ++k) half.lattice.clear_posteriors(k);
    }
    double sum = 0;
    for_middle_states([&](const Paths& paths, R* first, R* second) {
      const double octaves = paths.octaves_over(top);
      if (octaves <= -N::kNegligible) return;
      sum += *first = *second = shifted<Scalar<R>>(paths.mantissa, int(octaves));
    });
    // Taking the sum's own exponent out first keeps the digits of a loss near 0.
    int octaves;
    const double fraction = 2 * __builtin_frexp(sum, &octaves);
    const double log_total = top.log_of_power(octaves - 1) + __builtin_log(fraction);
    const E &ahead = halves_[0].emissions, &behind = halves_[1].emissions;
    if (larger(ahead.dropped, behind.dropped) + 100 > log_total) return kUnresolved;

    has_paths_ = true;
    const double loss = ahead.offset + behind.offset - log_total;
    for (auto& half : halves_) half.lattice.least = least_posterior<R>(utterance_, loss);
    return loss > 0 || !utterance_.normalize ? loss : 0;
  }

  Utterance utterance_;
  Columns columns_;
  int32_t* column_of_;
  int first_frames_;
  bool is_hopeless_ = false, has_paths_;
  Sweep<L, E> halves_[2];
};
