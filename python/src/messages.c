// A group's messages, and hetra.comm.Receipt.
#include "group.h"

PY_FUNCTION(send_message, "send", "($self, input, destination, tag=0, *, stream=None)",
            "Sends a message to one rank. It may wait for the matching receive.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[3]);
  const hetra_view *input;
  int32_t destination = 0, tag = 0;
  return py_none_if(group && py_to_int32("destination", arguments[1], &destination) &&
                    py_to_int32("tag", arguments[2], &tag) &&
                    py_borrow(&call, "input", arguments[0], PY_SHARE, &input) &&
                    PY_RUN(&call, hetra_send(group, input, destination, tag, call.stream)));
}

static bool borrow_sender(py_call *call, PyObject *object, int32_t **sender) {
  const hetra_view *view;
  int64_t count = 0;
  if (!py_borrow(call, "sender", object, PY_WRITE, &view)) return false;
  if (!view) return true;
  if (!py_check(hetra_view_count(view, &count))) return false;
  if (count != 1 || view->dtype != HETRA_I32 || view->device.type != HETRA_DEVICE_CPU) {
    return py_fail(PyExc_ValueError, "sender must be one int32 on the CPU");
  }
  *sender = hetra_view_address(view);
  py_call_keep_last(call);
  return true;
}

PY_FUNCTION(receive_message, "receive",
            "($self, output, source=None, tag=0, *, sender=None, stream=None)",
            "Takes the oldest message with the tag from `source`, or from any rank, and returns "
            "its rank. If the stream is yet to find that out it returns None; `sender`, a tensor "
            "of one int32, gets it with the data.") {
  enum { OUTPUT, SOURCE, TAG, SENDER, STREAM };
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[STREAM]);
  const hetra_view *output;
  int32_t source = HETRA_ANY_SOURCE, tag = 0, *sender = NULL;
  if (!group || !py_to_int32("source", arguments[SOURCE], &source) ||
      !py_to_int32("tag", arguments[TAG], &tag) ||
      !py_borrow(&call, "output", arguments[OUTPUT], PY_WRITE, &output) ||
      !borrow_sender(&call, arguments[SENDER], &sender) || !py_call_begin(&call)) {
    return NULL;
  }
  bool is_inline = py_stream_is_inline(call.stream);
  if (is_inline && !sender) sender = &source;
  if (!py_call_finish(&call, hetra_receive(group, output, source, tag, sender, call.stream))) {
    return NULL;
  }
  if (is_inline) source = *sender;
  return source == HETRA_ANY_SOURCE ? py_none_if(true) : PyLong_FromLong(source);
}

// ---- Receipts

typedef struct receipt_object {
  PyObject ob_base;
  hetra_receipt receipt;  // whose source is negative until a message has written it
} receipt_object;

static PyTypeObject *receipt_type;

static hetra_receipt *receipt_of(PyObject *self) { return &((receipt_object *)self)->receipt; }

static PyObject *receipt_new(PyTypeObject *type, PyObject *given, PyObject *keywords) {
  static char *names[] = {NULL};
  if (!PyArg_ParseTupleAndKeywords(given, keywords, ":Receipt", names)) return NULL;
  PyObject *self = py_new(type);
  if (self) receipt_of(self)->source = -1;
  return self;
}

PY_GETTER(get_source) {
  const hetra_receipt *receipt = receipt_of(self);
  return receipt->source < 0 ? py_none_if(true) : PyLong_FromLong(receipt->source);
}

PY_GETTER(get_count) {
  const hetra_receipt *receipt = receipt_of(self);
  return receipt->source < 0 ? py_none_if(true) : PyLong_FromLongLong(receipt->count);
}

bool py_init_receipt(PyObject *module) {
  static PyGetSetDef properties[] = {
      {"source", get_source, NULL, "The rank that sent the message, or None before it has come."},
      {"count", get_count, NULL, "The message's number of elements, or None before it has come."},
      {NULL}};
  static PyType_Slot slots[] = {
      {Py_tp_doc, "Receipt()\n--\n\nWhere receive_async says what its message turned out to be."},
      {Py_tp_new, receipt_new},
      {Py_tp_dealloc, py_free},
      {Py_tp_getset, properties},
      {0}};
  static PyType_Spec spec = {"hetra.comm.Receipt", sizeof(receipt_object), 0, PY_TYPE_FLAGS, slots};
  return py_add_type(module, &spec, &receipt_type);
}

// ---- Calls that give a future

// `arguments` are the tensor, the peer and the tag, of which a receive's peer and the tag may be
// NULL.
static bool to_message(py_call *call, bool sends, PyObject *const *arguments,
                       hetra_message *message) {
  *message = (hetra_message){sizeof *message, .peer = HETRA_ANY_SOURCE};
  return py_to_int32(sends ? "destination" : "source", arguments[1], &message->peer) &&
         py_to_int32("tag", arguments[2], &message->tag) &&
         py_borrow(call, sends ? "input" : "output", arguments[0], sends ? PY_SHARE : PY_WRITE,
                   &message->view);
}

static void release_kept(void *keep, PY_UNUSED hetra_status outcome,
                         PY_UNUSED hetra_tensor *value) {
  py_keepalive_release(keep);
}

// Gives up `keep` once the message has ended. If it cannot learn when that is, it never does.
static hetra_status begin(bool sends, hetra_group *group, const hetra_message *message,
                          hetra_stream *stream, py_keepalive *keep, hetra_future **future) {
  hetra_status status =
      (sends ? hetra_send_async : hetra_receive_async)(group, message, stream, future);
  if (status == HETRA_OK) return hetra_future_on_completion(*future, release_kept, keep);
  py_keepalive_release(keep);
  return status;
}

// `arguments` go on with the timeout and the stream.
static PyObject *pass_async(PyObject *self, bool sends, PyObject *const *arguments,
                            PyObject *receipt) {
  enum { TENSOR, PEER, TAG, TIMEOUT, STREAM };
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[STREAM]);
  hetra_message message;
  if (!group || !to_message(&call, sends, arguments, &message) ||
      !py_to_timeout(arguments[TIMEOUT], &message.timeout_seconds)) {
    return NULL;
  }
  if (receipt) message.receipt = receipt_of(receipt);
  py_keepalive *keep = py_call_keep_all(&call, receipt);
  if (!keep) return NULL;
  if (!py_call_begin(&call)) {
    py_keepalive_release(keep);
    return NULL;
  }
  hetra_future *future = NULL;
  if (py_call_finish(&call, begin(sends, group, &message, call.stream, keep, &future))) {
    return py_from_future(future, sends ? NULL : arguments[TENSOR]);
  }
  hetra_future_release(future);
  return NULL;
}

PY_FUNCTION(send_async, "send_async",
            "($self, input, destination, tag=0, *, timeout=None, stream=None)",
            "Begins a send, and returns a Future. `input` may be changed once that has finished.") {
  return pass_async(self, true, arguments, NULL);
}

PY_FUNCTION(receive_async, "receive_async",
            "($self, output, source=None, tag=0, *, timeout=None, stream=None, receipt=None)",
            "Begins a receive, and returns a Future of `output`. With a Receipt, which learns the "
            "sender and the length, an output of one row may be longer than the message.") {
  PyObject *receipt = arguments[5];
  if (receipt && Py_TYPE(receipt) != receipt_type) {
    return py_none_if(py_wrong_type("receipt", "a hetra.comm.Receipt", receipt));
  }
  return pass_async(self, false, arguments, receipt);
}

// ---- The exchange

// A call borrows only so many tensors, so each message has its own.
typedef struct batch {
  Py_ssize_t send_count, count;  // the sends come first
  py_call *calls;
  hetra_message *messages;
} batch;

static bool read_item(batch *b, Py_ssize_t index, PyObject *item) {
  bool sends = index < b->send_count;
  Py_ssize_t size = PyTuple_Check(item) ? PyTuple_Size(item) : 0;
  if (size < 2 || size > 3) {
    return py_wrong_type(sends ? "each of sends" : "each of receives",
                         "(tensor, rank) or (tensor, rank, tag)", item);
  }
  PyObject *peer = PyTuple_GetItem(item, 1);
  PyObject *arguments[] = {PyTuple_GetItem(item, 0), !sends && peer == Py_None ? NULL : peer,
                           size == 3 ? PyTuple_GetItem(item, 2) : NULL};
  return to_message(&b->calls[index], sends, arguments, &b->messages[index]);
}

// Returns how many calls have begun, which must then be finished. It holds the GIL either way.
static Py_ssize_t begin_calls(batch *b) {
  for (Py_ssize_t i = 0; i < b->count; i++) {
    if (!py_call_begin(&b->calls[i])) return i;
    if (!py_relock(HETRA_OK)) return i + 1;
    if (b->calls[i].stream == b->calls[0].stream) continue;
    py_fail(PyExc_ValueError,
            "the tensors belong to different devices or streams; use one device, and pass stream=");
    return i + 1;
  }
  return b->count;
}

static bool run_exchange(hetra_group *group, batch *b) {
  Py_ssize_t begun = begin_calls(b);
  bool succeeded =
      !PyErr_Occurred() &&
      PY_UNLOCKED(hetra_exchange(group, (int32_t)b->send_count, b->messages,
                                 (int32_t)(b->count - b->send_count), b->messages + b->send_count,
                                 b->count ? b->calls[0].stream : NULL));
  for (Py_ssize_t i = 0; i < begun; i++) {
    py_unlock();
    succeeded &= py_call_finish(&b->calls[i], HETRA_OK);
  }
  return succeeded;
}

static bool exchange_items(hetra_group *group, PyObject *sends, PyObject *receives, double timeout,
                           PyObject *stream) {
  batch b = {PyTuple_Size(sends), PyTuple_Size(sends) + PyTuple_Size(receives)};
  b.calls = PyMem_New(py_call, (size_t)b.count);
  b.messages = PyMem_New(hetra_message, (size_t)b.count);
  bool succeeded = (b.calls && b.messages) || PyErr_NoMemory();
  Py_ssize_t started = 0;
  for (; succeeded && started < b.count; started++) {
    py_call_start(&b.calls[started], stream);
    succeeded =
        read_item(&b, started,
                  started < b.send_count ? PyTuple_GetItem(sends, started)
                                         : PyTuple_GetItem(receives, started - b.send_count));
    b.messages[started].timeout_seconds = timeout;
  }
  succeeded = succeeded && run_exchange(group, &b);
  while (started > 0) py_call_end(&b.calls[--started]);
  PyMem_Free(b.calls);
  PyMem_Free(b.messages);
  return succeeded;
}

// A copy, since borrowing a tensor may run any code.
static PyObject *to_items(const char *name, PyObject *object) {
  if (PyList_Check(object) || PyTuple_Check(object)) return PySequence_Tuple(object);
  return py_none_if(py_wrong_type(name, "a list or a tuple", object));
}

PY_FUNCTION(exchange, "exchange", "($self, sends, receives, *, timeout=None, stream=None)",
            "Passes all these messages at once, so that no order of them can deadlock. Each is "
            "(tensor, rank) or (tensor, rank, tag); a receive's rank may be None, for any.") {
  PY_USE_GROUP(group, self);
  double timeout = 0;
  PyObject *sends =
      group && py_to_timeout(arguments[2], &timeout) ? to_items("sends", arguments[0]) : NULL;
  PyObject *receives = sends ? to_items("receives", arguments[1]) : NULL;
  bool succeeded = receives && exchange_items(group, sends, receives, timeout, arguments[3]);
  Py_XDECREF(sends);
  Py_XDECREF(receives);
  return py_none_if(succeeded);
}

PyMethodDef py_message_methods[] = {PY_ENTRY(send_message), PY_ENTRY(receive_message),
                                    PY_ENTRY(send_async),   PY_ENTRY(receive_async),
                                    PY_ENTRY(exchange),     {NULL}};
