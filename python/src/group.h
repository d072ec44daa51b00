// hetra.comm.Group, for the files that make it up and those that take one.
#ifndef HETRA_PYTHON_GROUP_H
#define HETRA_PYTHON_GROUP_H

#include "handle.h"

// ---- The type, and ways to create one (group.c)

#define PY_USE_GROUP(name, object) PY_USE(hetra_group, name, object, "the group")

bool py_is_group(const char *name, PyObject *object);

// As py_handle_adopt, with Group or a subclass. No group gives None.
PyObject *py_from_group(PyObject *type, bool created, hetra_group *group);

// A signature ends with these, and `arguments` points at the first.
#define PY_GROUP_OPTIONS "name=None, timeout=None, spin=None, numa_node=None, host=None"
bool py_to_group_options(PyObject *const *arguments, hetra_group_options *options);

// Positive seconds, of which infinity gives HETRA_NO_TIMEOUT.
bool py_to_timeout(PyObject *object, double *seconds);

// ---- Its collectives (collectives.c)

extern PyMethodDef py_collective_methods[];

bool py_to_operator(PyObject *object, hetra_operator *result);

// ---- Its messages (messages.c)

extern PyMethodDef py_message_methods[];

bool py_init_receipt(PyObject *module);

// ---- Transports written in Python (transport.c)

// The table holds a reference to the object until its `close` is called.
bool py_to_transport(PyObject *object, hetra_transport *transport);

// ---- Stores written in Python (store.c)

// The object has set(key, bytes), get(key) and connect(session, rank, size). The table borrows it.
hetra_store py_as_store(PyObject *object);

#endif
