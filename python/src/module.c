// hetra._core: the extension's entry point.
#include "binding.h"

static bool (*const parts[])(PyObject *module) = {
    py_init_errors,                        //
    py_init_threads,                       //
    py_init_exit,                          //
    py_init_dtype,                         //
    py_init_device,                        //
    py_init_stream,                        //
    py_init_event,                         //
    py_init_tensor,                        //
    py_init_borrowing,  py_init_autograd,  //
    py_init_future,                        //
    py_init_backend,                       //
    py_init_memory,                        //
    py_init_random,                        //
    py_init_autocast,                      //
    py_init_checkpoint,                    //
    py_init_quantize,                      //
    py_init_operations,                    //
    py_init_group,                         //
    py_init_transport,                     //
    py_init_workspace,                     //
    py_init_fusion,                        //
    py_init_clique,                        //
    py_init_graph,                         //
    py_init_core_api,                      //
};

bool py_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
  if (!*type) *type = (PyTypeObject *)PyType_FromSpec(spec);
  return *type && PyModule_AddType(module, *type) == 0;
}

void py_free(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyObject *py_import(const char *module, const char *name) {
  PyObject *imported = PyImport_ImportModule(module);
  PyObject *found = imported ? PyObject_GetAttrString(imported, name) : NULL;
  Py_XDECREF(imported);
  return found;
}

static int execute(PyObject *module) {
  // The library's threads take the GIL through PyGILState, which knows only the main interpreter.
  if (PyInterpreterState_GetID(PyInterpreterState_Get()) != 0) {
    PyErr_SetString(PyExc_ImportError, "hetra can only be imported by the main interpreter");
    return -1;
  }
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
    if (!parts[i](module)) return -1;
  }
  if (!py_check(HETRA_VERSION_CHECK())) return -1;
  return PyModule_AddStringConstant(module, "__version__", hetra_version());
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, execute}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "hetra._core",
                                 .m_doc = "The bindings of libhetra.", .m_slots = slots};

PyMODINIT_FUNC PyInit__core(void);
PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
