// How a search's bindings get a scorer and texts from Python. These need the GIL.
#pragma once

#include "_kernels/extension/objects.h"
#include "paths.h"
#include "scorer.h"

namespace xb {

// The scorer behind a handle, which may then die first. It is null for None.
std::shared_ptr<const AnyScorer> scorer_of(PyObject* handle);

// From a tuple of bytes.
std::vector<std::string> read_texts(PyObject* tuple);

// As a `Hypothesis` holds them.
PyObject* packed(const std::vector<Span>& spans);

}  // namespace xb
