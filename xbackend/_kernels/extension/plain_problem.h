// A shortcut past the Python checks of targets and lengths, which cost more than a small batch.
// It takes only valid, feasible int32 or int64 arrays, or lists of ints for the lengths. Python
// reads the rest, and words every error.
#pragma once

#include <algorithm>
#include <vector>

#include "_native/cpu/arrays.h"

namespace xb {

constexpr ptrdiff_t kLongestAxis = 1 << 29;  // so that the index of a lattice state fits an int

inline void check_target(const int32_t* target, int count, int frames, int classes, int blank) {
  int bad = 0, repeats = 0;
  for (int i = 0; i < count; ++i) {
    bad |= (unsigned(target[i]) >= unsigned(classes)) | (target[i] == blank);
  }
  // Repeats matter only if the frames are few.
  for (int i = 1; count > frames / 2 && i < count; ++i) repeats += target[i] == target[i - 1];
  require(!bad, "a label is out of range or is the blank");
  require(count <= frames - repeats, "a target does not fit in its frames");
}

struct Dimensions {
  Py_ssize_t batch, frames, classes, blank;
  long long ignore_id;
};

class Integers : public Array {
 public:
  explicit Integers(PyObject* object) : Array(object, "an argument", 'i', kAnyRank) {
    require(item_bytes() == 4 || item_bytes() == 8, "unusual dtype");
  }

  // Returns whether the numbers fit in 32 bits.
  bool copy(ptrdiff_t row, ptrdiff_t start, int count, int32_t* out) const {
    if (item_bytes() == 4) {
      std::copy_n(row_of<int32_t>(row) + start, count, out);
      return true;
    }
    const int64_t* const numbers = row_of<int64_t>(row) + start;
    int64_t lost = 0;
    for (int i = 0; i < count; ++i) lost |= numbers[i] ^ (out[i] = int32_t(numbers[i]));
    return !lost;
  }

  int64_t at(ptrdiff_t row, ptrdiff_t index) const {
    return item_bytes() == 8 ? row_of<int64_t>(row)[index] : row_of<int32_t>(row)[index];
  }

 private:
  template <class T>
  const T* row_of(ptrdiff_t row) const {
    return reinterpret_cast<const T*>(bytes() + (rank() == 2 ? row * stride(0) : 0));
  }
};

inline void read_lengths(PyObject* object, ptrdiff_t count, int64_t highest, int32_t* lengths) {
  const auto read = [&](auto length_of) {
    for (ptrdiff_t b = 0; b < count; ++b) {
      const int64_t length = length_of(b);
      require(length >= 0 && length <= highest, "bad length");
      lengths[b] = int32_t(length);
    }
  };
  if (const bool list = PyList_CheckExact(object); list || PyTuple_CheckExact(object)) {
    require(PyObject_Size(object) == count, "unusual shape");
    return read([&](ptrdiff_t b) {
      PyObject* const item = list ? PyList_GetItem(object, b) : PyTuple_GetItem(object, b);
      int overflows;  // the result is then -1
      return PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflows) : -1;
    });
  }
  const Integers given(object);
  require(given.rank() == 1 && given.size(0) == count, "unusual shape");
  read([&](ptrdiff_t b) { return given.at(0, b); });
}

// Frame counts, label counts and labels, end to end. Throws BadArgument for anything else.
inline std::vector<int32_t> read_plain_problem(const Dimensions& sizes, PyObject* targets_object,
                                               PyObject* input_lengths, PyObject* target_lengths) {
  const Integers targets(targets_object);
  const bool flat = targets.rank() == 1;
  const ptrdiff_t count = sizes.batch, width = targets.size(targets.rank() - 1);
  require(flat ? target_lengths != Py_None : targets.rank() == 2 && targets.size(0) == count,
          "unusual shape");
  for (const ptrdiff_t size : {count, width, sizes.frames, sizes.classes}) {
    require(size >= 0 && size <= kLongestAxis, "unusual shape");
  }

  std::vector<int32_t> packed(2 * count, int32_t(sizes.frames));
  if (input_lengths != Py_None) read_lengths(input_lengths, count, sizes.frames, packed.data());
  if (target_lengths != Py_None) read_lengths(target_lengths, count, width, packed.data() + count);
  ptrdiff_t total = 0;
  for (ptrdiff_t b = 0; b < count; ++b) {
    int32_t& length = packed[count + b];
    if (target_lengths == Py_None) {
      for (length = int32_t(width); length && targets.at(b, length - 1) == sizes.ignore_id;)
        --length;
    }
    total += length;
  }
  require(!flat || total == width, "bad length");

  packed.resize(2 * count + total);
  for (ptrdiff_t b = 0, used = 0; b < count; used += packed[count + b++]) {
    int32_t* const target = packed.data() + 2 * count + used;
    const int length = packed[count + b];
    require(targets.copy(b, flat ? used : 0, length, target), "bad label");
    check_target(target, length, packed[b], int(sizes.classes), int(sizes.blank));
  }
  return packed;
}

}  // namespace xb
