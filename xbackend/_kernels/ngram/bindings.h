// How another operation's bindings get a model from Python.
#pragma once

#include "_kernels/extension/objects.h"
#include "model.h"

namespace xb::ngram {

// The model behind an `NgramModel.handle`, which may then die first. It needs the GIL, and throws
// BadArgument for any other object.
std::shared_ptr<const Model> model_of(PyObject* handle);

}  // namespace xb::ngram
