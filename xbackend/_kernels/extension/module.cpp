// The Python module. Each operation's bindings.cpp has a table of its functions.
#include "bindings.h"

#include <cstdlib>

namespace xb {

extern PyMethodDef loss_methods[];
extern PyMethodDef alignment_methods[];
extern PyMethodDef beam_search_methods[];
extern PyMethodDef ngram_methods[];
extern PyMethodDef text_methods[];
extern PyMethodDef transducer_methods[];
extern PyMethodDef transducer_search_methods[];
extern PyMethodDef prefix_scoring_methods[];

namespace {

PyMethodDef* const kOperations[] = {
    loss_methods,
    alignment_methods,
    beam_search_methods,
    ngram_methods,
    text_methods,
    transducer_methods,
    transducer_search_methods,
    prefix_scoring_methods,
};

PyObject* read_variable(PyObject* arguments) {
  const char* name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return nullptr;
  const char* const value = std::getenv(name);
  return value ? PyUnicode_DecodeFSDefault(value) : Py_BuildValue("");
}

PyObject* builds(PyObject*) { return PyUnicode_FromString(build_names().c_str()); }

PyMethodDef methods[] = {
    {"builds", raising<builds>, METH_NOARGS, "The builds that this processor runs, fastest first."},
    {"getenv", raising<read_variable>, METH_VARARGS, "An environment variable, or None."},
    {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_extension", "Kernels for the CPU.", -1, methods};

}  // namespace
}  // namespace xb

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__extension() {
  xb::watch_for_forks();
  PyObject* module = PyModule_Create(&xb::definition);
  for (PyMethodDef* const functions : xb::kOperations) {
    if (module && PyModule_AddFunctions(module, functions) < 0) Py_CLEAR(module);
  }
  return module;
}
