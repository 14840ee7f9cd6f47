// The best alignment of each hypothesis, as a list of spans that runs from its last label back.
// Lists share their earlier spans and never change, so one number names a whole alignment.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <new>
#include <vector>

namespace xb {

// The empty hypothesis has this for its last label, and every list ends with it.
constexpr int32_t kNoLabel = -1;

struct Span {
  double probability;  // the label's, summed over its frames
  int32_t label, start, end;
  int32_t before;  // the span before it, in a SpanStore
};

// Most spans are soon abandoned. So new ones go to a nursery, which is emptied when it is full,
// and only those still in use are kept. Neither the work on a frame nor the nursery grows with the
// length of a stream. Numbers from 0 up are in the nursery, and negative ones are kept.
class SpanStore {
 public:
  static constexpr int32_t kNothing = -1;

  explicit SpanStore(int beam) : nursery_limit_(std::min(256 * size_t(beam), size_t(1) << 22)) {}

  void clear() {
    kept_.assign(1, {0, kNoLabel, 0, 0, kNothing});
    used_ = 0;
  }

  // When it is full, `keep` every list that is in use and then call `empty_nursery`.
  bool is_full() const { return size_t(used_) > nursery_limit_; }
  void empty_nursery() { used_ = 0; }

  // Makes room for this many calls of `add`.
  void reserve(size_t count) {
    if (used_ + count > nursery_.size()) nursery_.resize(2 * (used_ + count) + 256);
  }

  // An unwanted span is overwritten by the next one, which spares the caller a branch.
  int32_t add(const Span& span, bool wanted = true) {
    const int32_t number = used_;
    nursery_[number] = span;
    used_ += wanted;
    return number;
  }

  // A number for the same list that stays valid until `clear`.
  int32_t keep(int32_t last) {
    unkept_.clear();
    for (; last >= 0; last = nursery_[last].before) {
      if (nursery_[last].label != kMoved) unkept_.push_back(last);
    }
    for (; !unkept_.empty(); unkept_.pop_back()) {
      if (kept_.size() >= INT32_MAX) throw std::bad_alloc();
      Span& span = nursery_[unkept_.back()];
      span.before = last;
      kept_.push_back(span);
      span.label = kMoved;
      span.before = last = -int32_t(kept_.size());
    }
    return last;
  }

  bool is_kept(int32_t number) const { return number < 0 && size_t(~number) < kept_.size(); }

  // A kept list, from its first label on.
  std::vector<Span> read(int32_t last) const {
    std::vector<Span> spans;
    for (; kept_[~last].label != kNoLabel; last = spans.back().before)
      spans.push_back(kept_[~last]);
    std::reverse(spans.begin(), spans.end());
    return spans;
  }

 private:
  static constexpr int32_t kMoved = -2;  // the label of a span whose `before` names its kept copy

  size_t nursery_limit_;
  int32_t used_ = 0;
  std::vector<Span> nursery_;
  std::deque<Span> kept_;  // a vector would now and then copy a whole stream's spans
  std::vector<int32_t> unkept_;
};

}  // namespace xb
