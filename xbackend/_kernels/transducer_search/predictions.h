// Which row of Python's tables holds the prediction network's output for each prefix.
//
// A prefix is known by the hash of its labels, whichever utterance has it. It can be needed again
// only while some hypothesis is a prefix of it, so the rows of all others are used anew.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace xb::transducer {

class Predictions {
 public:
  static constexpr uint64_t kEmptyPrefix = 1;

  // The prefixes that the network must now be run on.
  struct Wanted {
    std::vector<int64_t> parents, labels, rows;
  } wanted;

  // Row 0 is the empty prefix's, which Python fills first.
  Predictions() { known_[kEmptyPrefix] = {0, 0}; }

  int64_t capacity() const { return capacity_; }

  int64_t row_of(uint64_t prefix, uint64_t parent, int label) {
    if (const auto found = known_.find(prefix); found != known_.end()) return found->second.row;
    if (free_.empty()) free_.push_back(capacity_++);
    const int64_t row = free_.back();
    free_.pop_back();
    wanted.parents.push_back(known_.at(parent).row);
    wanted.labels.push_back(label);
    wanted.rows.push_back(row);
    known_[prefix] = {parent, row};
    return row;
  }

  // Whether there are twice as many as the last `collect` kept.
  bool has_grown() const { return known_.size() > 2 * kept_ + 64; }

  // `for_each_live(visit)` calls visit(prefix, parent) for every hypothesis.
  template <class ForEachLive>
  void collect(ForEachLive for_each_live) {
    std::unordered_map<uint64_t, bool> stays;
    for_each_live([&](uint64_t prefix, uint64_t parent) {
      stays[known_.count(prefix) ? prefix : parent] = true;
    });
    std::vector<uint64_t> line;
    for (const auto& each : known_) {
      uint64_t prefix = each.first;
      for (; !stays.count(prefix) && known_.count(prefix); prefix = known_[prefix].parent) {
        line.push_back(prefix);
      }
      const bool descends = stays.count(prefix) && stays[prefix];
      for (; !line.empty(); line.pop_back()) stays[line.back()] = descends;
    }
    for (auto each = known_.begin(); each != known_.end();) {
      if (!stays[each->first]) free_.push_back(each->second.row);
      each = stays[each->first] ? std::next(each) : known_.erase(each);
    }
    kept_ = known_.size();
  }

 private:
  struct Entry {
    uint64_t parent;
    int64_t row;
  };

  std::unordered_map<uint64_t, Entry> known_;
  std::vector<int64_t> free_;
  int64_t capacity_ = 1;
  size_t kept_ = 0;
};

}  // namespace xb::transducer
