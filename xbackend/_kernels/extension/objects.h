// Hands C++ objects and lists to Python, for the operations whose objects live between calls.
#pragma once

#include "bindings.h"

#include <memory>
#include <typeinfo>

namespace xb {

// The object behind a handle that `wrap` made. It throws BadArgument for anything else.
template <class T>
T& unwrap(PyObject* handle) {
  require(PyCapsule_IsValid(handle, typeid(T).name()), "the handle is of the wrong kind");
  return *static_cast<T*>(PyCapsule_GetPointer(handle, typeid(T).name()));
}

// A handle that owns the object, or null with a Python exception.
template <class T>
PyObject* wrap(std::unique_ptr<T> object) {
  PyObject* const handle = PyCapsule_New(object.get(), typeid(T).name(),
                                         [](PyObject* dying) { delete &unwrap<T>(dying); });
  if (handle) object.release();
  return handle;
}

// A list of make(index), or null if one of them is.
template <class Make>
PyObject* list_of(size_t count, Make make) {
  PyObject* list = PyList_New(count);
  for (size_t i = 0; list && i < count; ++i) {
    PyObject* const item = make(i);
    if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
  }
  return list;
}

template <class Compute>
auto without_gil(Compute compute) {
  const WithoutGil released;
  return compute();
}

}  // namespace xb
