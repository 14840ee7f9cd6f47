// Reads NumPy arrays through __array_struct__, which needs no NumPy header and, unlike the buffer
// protocol, is within the stable ABI of Python 3.10.
#pragma once

#include <Python.h>

#include <stddef.h>

#include <cstdint>
#include <initializer_list>
#include <string>

namespace xb {

struct BadArgument {
  std::string message;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw BadArgument{message};
}

class Array {
 public:
  static constexpr int kAnyRank = 0;

  // The array must be aligned, in native byte order, and contiguous along its last axis.
  Array(PyObject* object, const char* name, char kind, int rank) : name_(name) {
    static PyObject* const attribute = PyUnicode_InternFromString("__array_struct__");
    if (attribute) capsule_.object = PyObject_GetAttr(object, attribute);
    if (capsule_.object) view_ = static_cast<View*>(PyCapsule_GetPointer(capsule_.object, nullptr));
    if (!view_) PyErr_Clear();
    check(view_ && view_->two == 2, "is no NumPy array");
    check(view_->kind == kind && (view_->flags & kNativeOrder), "has the wrong dtype");
    if (rank == kAnyRank) rank = view_->rank;
    check(rank > 0 && view_->rank == rank && view_->strides, "has the wrong rank");
    check(view_->flags & kAligned, "is not aligned");
    check((view_->flags & kContiguous) || size(rank - 1) == 1 || stride(rank - 1) == item_bytes(),
          "is not contiguous along its last axis");
  }

  int rank() const { return view_->rank; }
  ptrdiff_t size(int axis) const { return view_->shape[axis]; }
  ptrdiff_t stride(int axis) const { return view_->strides[axis]; }
  int item_bytes() const { return view_->item_bytes; }
  char* bytes() const { return view_->data; }

  void expect(int bytes_each, std::initializer_list<ptrdiff_t> shape) const {
    check(item_bytes() == bytes_each, "has the wrong dtype");
    int axis = 0;
    for (const ptrdiff_t length : shape) check(size(axis++) == length, "has the wrong shape");
  }

  void expect_writable() const { check(view_->flags & kWritable, "is read-only"); }

  template <class T>
  const T* input(std::initializer_list<ptrdiff_t> shape) const {
    expect(sizeof(T), shape);
    check(view_->flags & kContiguous, "is not contiguous");
    return reinterpret_cast<const T*>(bytes());
  }

  template <class T>
  T* output(std::initializer_list<ptrdiff_t> shape) const {
    expect_writable();
    return const_cast<T*>(input<T>(shape));
  }

 private:
  struct View {  // NumPy's PyArrayInterface
    int two, rank;
    char kind;
    int item_bytes, flags;
    intptr_t *shape, *strides;
    char* data;
  };
  static constexpr int kContiguous = 0x1, kAligned = 0x100, kNativeOrder = 0x200, kWritable = 0x400;

  struct Owned {
    PyObject* object = nullptr;
    Owned() = default;
    Owned(const Owned&) = delete;
    ~Owned() { Py_XDECREF(object); }
  };

  void check(bool condition, const char* fault) const {
    if (!condition) throw BadArgument{std::string(name_) + " " + fault};
  }

  const char* name_;
  Owned capsule_;
  View* view_ = nullptr;
};

}  // namespace xb
