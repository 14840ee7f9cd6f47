// What every form of the loss needs of an utterance's frames: their rows, the classes that become
// columns, and the posteriors that count.

struct Columns {
  bool dense;
  int count, blank;
  int32_t* classes;  // each column's class, unless dense

  static XB_INLINE bool can_be_dense(const Utterance& utterance) {
    return utterance.normalize && utterance.classes <= smaller(256, 64 + utterance.label_count);
  }
};

// A posterior up to this is left out. A frame's gradient is about as large as its loss, so a small
// loss needs small posteriors. Scores that are taken as they are may have any offset, so their loss
// does not tell.
template <class R>
XB_INLINE R least_posterior(const Utterance& utterance, double loss) {
  const double each = utterance.normalize ? loss / utterance.frames : 0;
  return R(larger(smaller(each, 1.0), 0x1p-22) * (sizeof(R) == 4 ? 0x1p-32 : 0x1p-68));
}

// The rows of the logits and of the gradient, in the order of one sweep.
template <class R>
class Frames {
 public:
  void start(const Utterance& utterance, const Columns& columns, int frames, bool reversed) {
    const ptrdiff_t first = reversed ? utterance.frames - 1 : 0, step = reversed ? -1 : 1;
    utterance_ = &utterance;
    logits_ = utterance.logits + first * utterance.logits_stride;
    logits_step_ = step * utterance.logits_stride;
    gradient_ =
        utterance.gradient ? utterance.gradient + first * utterance.gradient_stride : nullptr;
    gradient_step_ = step * utterance.gradient_stride;
    columns_ = columns;
    frames_ = frames;
    classes_ = utterance.classes;
    weight_ = R(utterance.weight);
    shift_ = 0;
    offset = 0;
    dropped = -__builtin_inf();
  }

  void fill_gradient(R value) {
    for (int t = 0; t < frames_; ++t) {
      for (int v = 0; v < classes_; ++v) gradient(t)[v] = value;
    }
  }

  // A table may hold a frame's probabilities times a factor. Adding this to the loss undoes those.
  double offset;
  // A bound on the log-probability of every finite logit that was too low and counted as -inf.
  double dropped;

 protected:
  XB_INLINE const R* logits(int frame) const {
    return reinterpret_cast<const R*>(logits_ + frame * logits_step_);
  }
  XB_INLINE R* gradient(int frame) const {
    return reinterpret_cast<R*>(gradient_ + frame * gradient_step_);
  }

  // Lanes past the last frame get that frame's row, so that padding is never touched. A writer must
  // store those lanes before the frame's own, or subtract 0 for them.
  template <class T, int W>
  XB_INLINE void find_rows(int chunk, T* (&rows)[W]) const {
    XB_UNROLL for (int f = 0; f < W; ++f) {
      const int frame = smaller(chunk * W + f, larger(0, frames_ - 1));
      if constexpr (std::is_const_v<T>) rows[f] = logits(frame);
      else rows[f] = gradient(frame);
    }
  }

  // Returns sum(row, classes, shift_), and leaves the softmax's part of the gradient in its row.
  template <class SumOfRow>
  XB_INLINE typename RowSoftmax<R>::Sum start_row(int frame, SumOfRow sum_of) {
    R* const terms = gradient_ && utterance_->with_softmax ? gradient(frame) : nullptr;
    if (gradient_ && !terms) __builtin_memset(gradient(frame), 0, classes_ * sizeof(R));
    if (!utterance_->normalize) return {1, 1, 0};
    const auto sum = sum_of({logits(frame), terms, logits_step_, gradient_step_}, classes_, shift_);
    if (terms) RowSoftmax<R>::scale(terms, classes_, weight_ / sum.total);
    return sum;
  }

  const Utterance* utterance_;
  const char* logits_;
  char* gradient_;
  ptrdiff_t logits_step_, gradient_step_;
  Columns columns_;
  int frames_, classes_;
  R weight_, shift_;
};

// C++ finds the members of a base that is a template only if they are declared again.
#define XB_USING_FRAMES                                                                          \
  using Frames<R>::logits, Frames<R>::gradient, Frames<R>::utterance_, Frames<R>::columns_,      \
      Frames<R>::frames_, Frames<R>::classes_, Frames<R>::weight_, Frames<R>::shift_,            \
      Frames<R>::logits_step_, Frames<R>::gradient_step_, Frames<R>::find_rows
