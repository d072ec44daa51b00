// hetra.Event.
#include "threads.h"

typedef struct event_object {
  PyObject ob_base;
  hetra_event *event;
  bool has_home;
  hetra_device home;  // the device that it was made for
} event_object;

static PyTypeObject *event_type;

static hetra_event *event_of(PyObject *self) { return ((event_object *)self)->event; }

// Takes over the event.
static PyObject *wrap(hetra_event *event) {
  event_object *self = py_new(event_type);
  if (self) {
    self->event = event;
  } else {
    hetra_event_release(event);
  }
  return (PyObject *)self;
}

static PyObject *create(uint32_t flags) {
  hetra_event *event;
  return py_check(hetra_event_create(flags, &event)) ? wrap(event) : NULL;
}

PyObject *py_new_event(void) { return create(0); }

bool py_to_event(const char *name, PyObject *object, hetra_event **result) {
  if (!object) return true;
  if (!Py_IS_TYPE(object, event_type)) return py_wrong_type(name, "a hetra.Event", object);
  *result = event_of(object);
  return true;
}

static PyObject *event_new(PY_UNUSED PyTypeObject *type, PyObject *given, PyObject *keywords) {
  static char *names[] = {"device", "enable_timing", "blocking", "interprocess", NULL};
  PyObject *where = Py_None, *switches[3] = {NULL};
  hetra_device home = hetra_current_device();
  if (!PyArg_ParseTupleAndKeywords(given, keywords, "|O$OOO:Event", names, &where, &switches[0],
                                   &switches[1], &switches[2]) ||
      (where != Py_None && !py_to_device("device", where, &home))) {
    return NULL;
  }
  static const uint32_t bits[] = {HETRA_EVENT_TIMING, HETRA_EVENT_BLOCKING,
                                  HETRA_EVENT_INTERPROCESS};
  uint32_t flags = 0;
  for (int i = 0; i < 3; i++) {
    bool on = false;
    if (!py_to_bool(names[1 + i], switches[i], &on)) return NULL;
    if (on) flags |= bits[i];
  }
  event_object *self = (event_object *)create(flags);
  if (self) {
    self->has_home = where != Py_None;
    self->home = home;
  }
  return (PyObject *)self;
}

static void event_dealloc(PyObject *self) {
  hetra_event_release(event_of(self));
  py_free(self);
}

PY_GETTER(get_device) {
  hetra_device device;
  return hetra_event_device(event_of(self), &device) ? py_from_device(device) : py_none_if(true);
}

PY_GETTER(get_event_id) { return PyLong_FromVoidPtr(event_of(self)); }

// The stream that is meant by None: the current one of the device that the event was first recorded
// on, or else made for.
static bool choose_stream(PyObject *self, PyObject *given, hetra_stream **stream) {
  const event_object *its = (event_object *)self;
  hetra_device device = its->home;
  if (given) return py_to_stream("stream", given, stream);
  if (!hetra_event_device(its->event, &device) && !its->has_home) return true;
  return py_check(hetra_current_stream(device, stream));
}

PY_FUNCTION(record, "record", "($self, stream=None)",
            "Marks the work queued so far on the stream, or on the current one.") {
  hetra_stream *stream = NULL;
  return py_none_if(choose_stream(self, arguments[0], &stream) &&
                    PY_UNLOCKED(hetra_event_record(event_of(self), stream)));
}

PY_FUNCTION(make_wait, "wait", "($self, stream=None)",
            "Makes later work on the stream, or on the current one, wait. On the CPU's default "
            "stream this blocks.") {
  hetra_stream *stream = NULL;
  hetra_device device = hetra_current_device();
  hetra_event_device(event_of(self), &device);
  bool chosen = device.type == hetra_current_device().type
                    ? py_to_stream("stream", arguments[0], &stream)
                    : choose_stream(self, arguments[0], &stream);
  return py_none_if(chosen &&
                    (stream || py_check(hetra_current_stream(hetra_current_device(), &stream))) &&
                    py_stream_wait_event(stream, event_of(self)));
}

PY_FUNCTION(query, "query", "($self)", "Whether it has been passed, or was never recorded.") {
  bool done;
  return PY_UNLOCKED(hetra_event_query(event_of(self), &done)) ? PyBool_FromLong(done) : NULL;
}

PY_FUNCTION(synchronize, "synchronize", "($self)", "Waits until it has been passed.") {
  return py_none_if(py_wait_event(event_of(self)));
}

PY_FUNCTION(elapsed_time, "elapsed_time", "($self, end_event)",
            "Milliseconds from this timing event to the other. Both must have been passed.") {
  hetra_event *end = NULL;
  double milliseconds;
  if (!py_to_event("end_event", arguments[0], &end) ||
      !PY_UNLOCKED(hetra_event_elapsed(event_of(self), end, &milliseconds))) {
    return NULL;
  }
  return PyFloat_FromDouble(milliseconds);
}

PY_FUNCTION(ipc_handle, "ipc_handle", "($self)",
            "Bytes with which another process opens this interprocess event.") {
  hetra_event_handle handle;
  if (!PY_UNLOCKED(hetra_event_export(event_of(self), &handle))) return NULL;
  return PyBytes_FromStringAndSize((char *)handle.bytes, sizeof handle.bytes);
}

PY_FUNCTION(from_ipc_handle, "from_ipc_handle", "($type, device, ipc_handle)",
            "Opens another process's event.") {
  hetra_device device = hetra_current_device();
  hetra_event_handle handle;
  hetra_event *event;
  if (!py_to_device("device", arguments[0], &device) ||
      !py_to_bytes("ipc_handle", arguments[1], &handle, sizeof handle) ||
      !PY_UNLOCKED(hetra_event_import(device, &handle, &event))) {
    return NULL;
  }
  return wrap(event);
}

static PyMethodDef methods[] = {PY_ENTRY(record),
                                PY_ENTRY(make_wait),
                                PY_ENTRY(query),
                                PY_ENTRY(synchronize),
                                PY_ENTRY(elapsed_time),
                                PY_ENTRY(ipc_handle),
                                PY_ENTRY_WITH(from_ipc_handle, METH_CLASS),
                                {NULL}};

static PyGetSetDef properties[] = {
    {"device", get_device, NULL, "The device of its first record, and None until then."},
    {"event_id", get_event_id, NULL, "A number that no other live event has."},
    {NULL}};

static PyType_Slot slots[] = {
    {Py_tp_doc,
     "Event(device=None, *, enable_timing=False, blocking=False, interprocess=False)\n--\n\n"
     "A point in a stream that the host and other streams can wait for. Given no stream, its\n"
     "first record is on the current one of `device`."},
    {Py_tp_new, event_new},
    {Py_tp_dealloc, event_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0}};

bool py_init_event(PyObject *module) {
  static PyType_Spec spec = {"hetra.Event", sizeof(event_object), 0, PY_TYPE_FLAGS, slots};
  return py_add_type(module, &spec, &event_type);
}
