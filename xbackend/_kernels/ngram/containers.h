// An array and a hash index that never hold two copies of themselves while they grow, so that a
// model needs no more memory to load than to use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

namespace xb::ngram {

constexpr uint32_t kAbsent = UINT32_MAX;

// For plain data. realloc moves a large block by remapping its pages, where std::vector copies.
template <class T>
class GrowingArray {
 public:
  size_t size() const { return size_; }
  T& operator[](size_t index) { return items_.get()[index]; }
  const T& operator[](size_t index) const { return items_.get()[index]; }

  void append(const T* first, size_t count) {
    if (size_ + count > capacity_) reallocate((size_ + count) * 3 / 2);
    std::memcpy(items_.get() + size_, first, count * sizeof(T));
    size_ += count;
  }

  void push_back(const T& item) { append(&item, 1); }
  void shrink_to_fit() { reallocate(std::max<size_t>(size_, 1)); }

 private:
  struct Free {
    void operator()(T* items) const { std::free(items); }
  };

  void reallocate(size_t capacity) {
    T* const old = items_.release();
    T* const moved = static_cast<T*>(std::realloc(old, capacity * sizeof(T)));
    items_.reset(moved ? moved : old);
    if (!moved) throw std::bad_alloc();
    capacity_ = capacity;
  }

  std::unique_ptr<T, Free> items_;
  size_t size_ = 0, capacity_ = 0;
};

// Finds the ids 0, 1, 2, ... of items that are stored elsewhere, by linear probing. A slot holds
// an id plus one, and bits of the hash in the bits that the id leaves free. So a search seldom
// reads an item other than the one that it finds.
class HashIndex {
 public:
  template <class Matches>
  uint32_t find(uint64_t hash, Matches matches) const {
    for (size_t at = home(hash); slots_[at]; at = next(at)) {
      if ((slots_[at] ^ uint32_t(hash)) & ~id_mask_) continue;
      const uint32_t id = (slots_[at] & id_mask_) - 1;
      if (matches(id)) return id;
    }
    return kAbsent;
  }

  void prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[home(hash)]); }

  // The id that `find` would try first, or kAbsent. It reads no item, so it suits a prefetch.
  uint32_t guess(uint64_t hash) const {
    return find(hash, [](uint32_t) { return true; });
  }

  // Adds the next id. `expected` is the final count that a file claims. It only keeps the last
  // growth from overshooting, so a false claim costs nothing.
  template <class HashOf>
  void add(size_t expected, HashOf hash_of) {
    if (count_ == capacity_) {
      grow(count_ < expected ? std::min(4 * count_ + 64, expected) : count_ + count_ / 4 + 1);
      for (size_t id = 0; id < count_; ++id) {
        if (id + kLookAhead < count_) prefetch(hash_of(id + kLookAhead));
        place(hash_of(id), id);
      }
    }
    place(hash_of(count_), count_);
    ++count_;
  }

 private:
  static constexpr size_t kLookAhead = 16;

  size_t home(uint64_t hash) const { return (hash >> 32) * slots_.size() >> 32; }
  size_t next(size_t at) const { return at + 1 == slots_.size() ? 0 : at + 1; }

  void grow(size_t capacity) {
    slots_ = std::vector<uint32_t>();  // The old slots go before the new ones come.
    slots_.resize(capacity + capacity * 2 / 3 + 1);
    capacity_ = capacity;
    while (id_mask_ < capacity) id_mask_ = id_mask_ << 1 | 1;
  }

  void place(uint64_t hash, size_t id) {
    size_t at = home(hash);
    while (slots_[at]) at = next(at);
    slots_[at] = (uint32_t(hash) & ~id_mask_) | uint32_t(id + 1);
  }

  std::vector<uint32_t> slots_ = {0};
  size_t count_ = 0, capacity_ = 0;
  uint32_t id_mask_ = 0;
};

// Spreads every bit of a key over the whole hash.
inline uint64_t scramble(uint64_t key) {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  key = (key ^ key >> 32) * kGoldenRatio;
  key = (key ^ key >> 29) * kGoldenRatio;
  return key ^ key >> 32;
}

}  // namespace xb::ngram
