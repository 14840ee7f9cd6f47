// The loss of a short float32 utterance, in plain doubles, whose own exponent is enough for it.
// Slot i holds label i and the blank after it. With p the frame's probabilities,
//
//   label'[i] = p(label i) * (label[i] + blank[i-1] + label[i-1])
//   blank'[i] = p(blank)   * (blank[i] + label[i])
//
// where label[i-1] is left out if label i repeats it. The blank before the first label is "the
// lead". The same recursion, transposed, gives beta / P on the way back, and a label's posterior is
// that times its forward variable. The blank has the rest of the frame's posterior.
//
// It takes the steps of `Loss`, but the first half is the whole utterance.
//
// It is about a quarter quicker. It is tried with a softmax, a target that is not empty, V at most
// 256 and L + 64, and T * (ln V + 2.4) below 1,150. It passes the utterance on if a probability is
// below about 1e-37, or the loss is above 1,150 or below 1.5e-8 a frame. The first frames mostly
// tell; if only the last do, the utterance takes half as long again as without this kernel.

class ShortLoss {
 public:
  // Even an untrained model's loss should be in range, with only one path.
  static bool suits(const Utterance& utterance) {
    return Columns::can_be_dense(utterance) && utterance.label_count > 0 &&
           utterance.frames * (__builtin_log(utterance.classes) + kNoisePerFrame) < kLargestLoss;
  }

  static size_t workspace_bytes(const Utterance& utterance) {
    Arena arena{nullptr};
    arena.take<ShortLoss>(1);
    ShortLoss().reserve(arena, utterance);
    return arena.used;
  }

  static void prepare(const Utterance& utterance, char* workspace) {
    Arena arena{workspace};
    ShortLoss& loss = *new (arena.take<ShortLoss>(1)) ShortLoss;
    loss.reserve(arena, utterance);
    loss.read_labels();
  }

  static void sweep_in(char* workspace, int half) {
    ShortLoss& loss = *reinterpret_cast<ShortLoss*>(workspace);
    if (half == 0) loss.loss_ = loss.forward();
  }

  static double join(char* workspace) { return reinterpret_cast<ShortLoss*>(workspace)->loss_; }

  static void sweep_out(char* workspace, int half) {
    ShortLoss& loss = *reinterpret_cast<ShortLoss*>(workspace);
    if (half == 0 && loss.loss_ != kUnresolved) loss.backward();
  }

 private:
  using N = Lanes<float>;
  using D = Lanes<double>;
  using Real = N::Real;
  using Double = D::Real;
  static constexpr int W = N::kWidth, H = D::kWidth;
  // A group stays in registers for this many frames, since a trip through memory is slower than a
  // step. AVX-512 has twice the registers.
  static constexpr int kFrames = W == 16 ? 4 : 2;

  // The lead starts high, to use both halves of the range. The room above it is for the spare
  // slots, which count the same paths many times, and for frames that sum to as much as 16/15.
  static constexpr int kStartOctaves = 768;
  // The total is then above 2^-900, and all that underflow can take from it is less than 2^-970.
  static constexpr double kLargestLoss = 1150;
  // Logits from N(0, 4) cost up to 2 nats a frame more than equal ones, and this has some room.
  static constexpr double kNoisePerFrame = 2.4;
  // The blank's posterior takes in what trimming drops, which shrinks with the loss, and about
  // 1e-15 of rounding, which does not. That would show in a smaller loss's gradient.
  static constexpr double kLeastLossPerFrame = 0x1p-26;

  // A number for each slot of a group of W. Only an even slot's neighbour is in another lane.
  struct Group {
    Double even, odd;

    XB_INLINE Group operator+(Group x) const { return {even + x.even, odd + x.odd}; }
    XB_INLINE Group operator*(Group x) const { return {even * x.even, odd * x.odd}; }
    XB_INLINE Group operator*(Double x) const { return {even * x, odd * x}; }
    XB_INLINE Group multiply_add(Group x, Group y) const {
      return {D::multiply_add(even, x.even, y.even), D::multiply_add(odd, x.odd, y.odd)};
    }
    XB_INLINE double& operator[](unsigned slot) {
      return reinterpret_cast<double*>(slot % 2 ? &odd : &even)[slot % W / 2];
    }
  };
  struct States {
    Group label, blank;
  };

  // A float for each frame of a chunk and slot of a group, in the order that `transpose_halves`
  // makes of the even slots' columns and then the odd ones'.
  union Tile {
    typedef float Half __attribute__((vector_size(XB_VECTOR_BYTES / 2), may_alias));
    Real vectors[W];
    Half halves[2][W];

    static constexpr int slot_of(int vector) { return vector % H * 2 + vector / H; }
    static constexpr int place_of(int frame) { return frame % H * 2 + frame / H; }
    XB_INLINE Group get(int frame) const {
      return {widened(halves[0][place_of(frame)]), widened(halves[1][place_of(frame)])};
    }
    XB_INLINE void set(int frame, Group x) {
      halves[0][place_of(frame)] = __builtin_convertvector(x.even, Half);
      halves[1][place_of(frame)] = __builtin_convertvector(x.odd, Half);
    }
    static XB_INLINE Double widened(Half x) {
#ifdef XB_X86_FMA  // GCC would convert it in two parts
      return XB_X86(cvtps_pd)(x);
#else
      return __builtin_convertvector(x, Double);
#endif
    }
  };

  // What the way back needs of one group and chunk.
  struct Record {
    Tile probabilities;
    Group labels[W];
    Group last_blank;
  };

  void reserve(Arena& arena, const Utterance& utterance) {
    utterance_ = utterance;
    groups_ = divide_up(utterance.label_count, W);
    chunks_ = divide_up(utterance.frames, W);
    const int kept_chunks = utterance.gradient ? chunks_ : 1;
    emissions_.reserve(arena, utterance.classes, 1, chunks_, kept_chunks);
    columns_ = arena.take<int32_t>(groups_ * W);
    skips_ = arena.take<Group>(groups_);
    states_ = arena.take<States>(groups_);
    posteriors_ = arena.take<Tile>(groups_);
    sums_ = arena.take<Real>(utterance.classes);
    records_ = arena.take<Record>(groups_ * kept_chunks);
  }

  void read_labels() {
    const int32_t* const labels = utterance_.labels;
    const int count = utterance_.label_count;
    __builtin_memcpy(columns_, labels, count * sizeof *labels);
    for (int i = count; i < groups_ * W; ++i) columns_[i] = utterance_.blank;
    for (int k = 0; k < groups_; ++k) skips_[k] = {D::all(1), D::all(1)};
    for (int i = 0; i + 1 < count; ++i) {
      if (labels[i] == labels[i + 1]) skips_[i / W][i] = 0;
    }
  }

  double forward() {
    const int frames = utterance_.frames, last = utterance_.label_count - 1;
    const Columns columns = {/*dense=*/true, utterance_.classes, utterance_.blank};
    emissions_.start(utterance_, columns, frames, /*reversed=*/false);
    for (int k = 0; k < groups_; ++k) clear(k);
    lead_ = __builtin_ldexp(1, kStartOctaves);
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (!emissions_.compute(chunk) || emissions_.table(chunk).exponents) return kUnresolved;
      spread(chunk);
      advance(chunk);
      if (chunk == 0 && chunks_ > 2 && !looks_in_range()) return kUnresolved;
    }
    total_ = states_[last / W].label[last] + states_[last / W].blank[last];
    const double loss = loss_of(total_);
    return in_range(loss) ? loss : kUnresolved;
  }

  // Taking the exponent out first keeps the digits of a loss near 0.
  double loss_of(double total) const {
    int octaves;
    const double fraction = 2 * __builtin_frexp(total, &octaves);
    return emissions_.offset - __builtin_log(fraction) +
           (kStartOctaves + 1 - octaves) * Exponential<double>::kLn2;
  }

  bool in_range(double loss) const {
    return loss > utterance_.frames * kLeastLossPerFrame && loss < kLargestLoss;
  }

  // Guesses from the first chunk, which spares most utterances that would fail a wasted sweep.
  bool looks_in_range() const {
    const Group both = states_->label + states_->blank;
    return in_range(loss_of(lead_ + D::sum(both.even + both.odd)) * utterance_.frames / W);
  }

  void backward() {
    const int last = utterance_.label_count - 1;
    const float least = least_posterior<float>(utterance_, loss_);
    for (int u = 0; u < utterance_.classes; ++u) sums_[u] = Real{};
    Range live = {groups_ - 1, groups_};
    clear(live.first);
    states_[last / W].label[last] = states_[last / W].blank[last] = 1 / total_;
    for (int chunk = chunks_ - 1; chunk >= 0; --chunk) {
      live = trimmed(chunk, live, least);
      // A path moves one slot per frame at most, so a chunk can add one group.
      if (live.first > reachable(chunk).first) clear(--live.first);
      retreat(chunk, live);
      collect(live);
      emissions_.write_gradient(chunk, sums_, least);
    }
  }

  XB_INLINE void clear(int k) { states_[k].label = states_[k].blank = {Double{}, Double{}}; }

  // The groups that a path can have reached, and from which it could still reach the end on the
  // frame before the chunk.
  XB_INLINE Range reachable(int chunk) const {
    const int slack = utterance_.frames - utterance_.label_count;
    return {larger(0, chunk * W - 1 - slack) / W, smaller(chunk + 1, groups_)};
  }

  XB_INLINE Record* records(int chunk) const {
    return records_ + (utterance_.gradient ? chunk * groups_ : 0);
  }

  // Past the last frame only the blank is possible, and certain, so every chunk takes W steps.
  void spread(int chunk) {
    const Real* const table = emissions_.table(chunk).probabilities;
    const int frames = utterance_.frames - chunk * W;
    const Range range = reachable(chunk);
    Record* const record = records(chunk);
    const int32_t* column = columns_ + range.first * W;
    for (ptrdiff_t k = range.first; k < range.end; ++k, column += W) {
      Real block[W];
      XB_UNROLL for (int i = 0; i < W; ++i)
        block[i] = table[column[Tile::slot_of(i)]];
      if (frames < W) {
        XB_UNROLL for (Real& each : block)
          each = N::where(N::indices() < float(frames), each);
      }
      N::transpose_halves(block);
      XB_UNROLL for (int i = 0; i < W; ++i)
        record[k].probabilities.vectors[i] = block[i];
    }
  }

  void advance(int chunk) {
    const Range range = reachable(chunk);
    const Real& of_blanks = emissions_.table(chunk).probabilities[utterance_.blank];
    const Group* const skips = skips_;
    States* const states = states_;
    Record* const record = records(chunk);
    double lead = range.first ? 0 : lead_;
    XB_UNROLL for (int start = 0; start < W; start += kFrames) {
      Double of_blank[kFrames], before[kFrames];
      XB_UNROLL for (int j = 0; j < kFrames; ++j) {
        of_blank[j] = D::all(of_blanks[start + j]);
        before[j] = D::all(lead);
        lead *= of_blank[j][0];
      }
      for (ptrdiff_t k = range.first; k < range.end; ++k) {
        States now = states[k];
        XB_UNROLL for (int j = 0; j < kFrames; ++j) {
          const Group leaving = now.label.multiply_add(skips[k], now.blank);
          const Group arriving = {D::left_neighbours(before[j], leaving.odd), leaving.even};
          before[j] = leaving.odd;
          now = {(now.label + arriving) * record[k].probabilities.get(start + j),
                 (now.blank + now.label) * of_blank[j]};
          record[k].labels[start + j] = now.label;
        }
        states[k] = now;
        if (start + kFrames == W) record[k].last_blank = now.blank;
      }
    }
    lead_ = lead;
  }

  // The part of `live` that has a posterior on the chunk's last frame.
  Range trimmed(int chunk, Range live, double least) const {
    const Record* const record = records(chunk);
    return live.within(reachable(chunk)).trimmed([&](int k) {
      const Group posterior =
          record[k].labels[W - 1] * states_[k].label + record[k].last_blank * states_[k].blank;
      return !D::any(posterior.even + posterior.odd > least);
    });
  }

  // Undoes a chunk. The labels' posteriors go to `posteriors_`, and the blank's to `sums_`.
  void retreat(int chunk, Range range) {
    const Real& of_blanks = emissions_.table(chunk).probabilities[utterance_.blank];
    const Group* const skips = skips_;
    const Record* const record = records(chunk);
    States* const states = states_;
    Tile* const posteriors = posteriors_;
    Double label_sums[2][H];
    XB_UNROLL for (int start = W - kFrames; start >= 0; start -= kFrames) {
      Double of_blank[kFrames], after[kFrames] = {}, sum[kFrames] = {};
      XB_UNROLL for (int j = 0; j < kFrames; ++j)
        of_blank[j] = D::all(of_blanks[start + j]);
      for (ptrdiff_t k = range.end - 1; k >= range.first; --k) {
        States now = states[k];
        XB_UNROLL for (int j = kFrames - 1; j >= 0; --j) {
          const Group posterior = record[k].labels[start + j] * now.label;
          const Group label = now.label * record[k].probabilities.get(start + j);
          const Group blank = now.blank * of_blank[j];
          const Group next = {label.odd, D::right_neighbours(label.even, after[j])};
          after[j] = label.even;
          now = {next.multiply_add(skips[k], label + blank), blank + next};
          posteriors[k].set(start + j, posterior);
          sum[j] += posterior.even + posterior.odd;
        }
        states[k] = now;
      }
      XB_UNROLL for (int j = 0; j < kFrames; ++j)
        label_sums[(start + j) / H][(start + j) % H] = sum[j];
    }
    Tile::Half* const blank_sums = reinterpret_cast<Tile::Half*>(sums_ + utterance_.blank);
    XB_UNROLL for (int h = 0; h < 2; ++h)
      blank_sums[h] = __builtin_convertvector(1 - D::sums(label_sums[h]), Tile::Half);
  }

  void collect(Range range) {
    const Tile* const posteriors = posteriors_;
    const int32_t* column = columns_ + range.first * W;
    Real* const sums = sums_;
    for (ptrdiff_t k = range.first; k < range.end; ++k, column += W) {
      Real block[W];
      XB_UNROLL for (int i = 0; i < W; ++i)
        block[i] = posteriors[k].vectors[i];
      N::transpose_halves(block);
      XB_UNROLL for (int i = 0; i < W; ++i)
        sums[column[Tile::slot_of(i)]] += block[i];
    }
  }

  Utterance utterance_;
  Emissions<float> emissions_;
  int groups_, chunks_;
  int32_t* columns_;  // each slot's class; the blank for the spare slots of the last group
  Group* skips_;      // 0 where the next label is the same, else 1
  States* states_;    // forward variables, and then backward ones
  Record* records_;
  Tile* posteriors_;
  Real* sums_;  // of the posteriors, by class
  double lead_, total_, loss_;
};
