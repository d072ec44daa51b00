// A group's collectives. Each returns its output.
#include "group.h"

bool py_to_operator(PyObject *object, hetra_operator *result) {
  static const char *const names[] = {"sum",     "average", "product", "minimum",
                                      "maximum", "bit_and", "bit_or",  "bit_xor"};
  int choice = HETRA_SUM;
  if (!py_to_choice("op", object, names, sizeof names / sizeof *names, &choice)) return false;
  *result = (hetra_operator)choice;
  return true;
}

static bool to_counts(const char *name, PyObject *object, hetra_group *group, int64_t *counts) {
  int32_t size = hetra_group_size(group), given = size;
  if (!py_to_integers(name, object, HETRA_MAX_GROUP_SIZE, &given, counts)) return false;
  return given == size ||
         py_fail(PyExc_ValueError, "%s has %d items, for %d ranks", name, given, size);
}

typedef struct pair {
  const hetra_view *input, *output;
  PyObject *result;
} pair;

// `arguments` are the input and the output.
static bool borrow_pair(py_call *call, PyObject *const *arguments, pair *views) {
  views->result = arguments[1];
  return py_borrow(call, "input", arguments[0], PY_READ, &views->input) &&
         py_borrow(call, "output", arguments[1], PY_WRITE, &views->output);
}

// With no output, the input is that too.
static bool borrow_in_place(py_call *call, PyObject *const *arguments, pair *views) {
  if (arguments[1]) return borrow_pair(call, arguments, views);
  bool borrowed = py_borrow(call, "input", arguments[0], PY_WRITE, &views->input) &&
                  py_check_autograd("input", arguments[0], PY_READ);
  views->output = views->input;
  views->result = arguments[0];
  return borrowed;
}

static PyObject *result_if(bool succeeded, const pair *views) {
  return succeeded && views->result ? Py_NewRef(views->result) : py_none_if(succeeded);
}

PY_FUNCTION(barrier, "barrier", "($self, *, stream=None)",
            "Finishes once every rank has reached it.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[0]);
  return py_none_if(group && PY_RUN(&call, hetra_barrier(group, call.stream)));
}

PY_FUNCTION(broadcast, "broadcast", "($self, buffer, root=0, *, stream=None)",
            "Copies the root's buffer into every other rank's.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[2]);
  const hetra_view *buffer;
  int32_t root = 0;
  if (!group || !py_to_int32("root", arguments[1], &root)) return NULL;
  py_access access = root == hetra_group_rank(group) ? PY_SHARE : PY_WRITE;
  bool done = py_borrow(&call, "buffer", arguments[0], access, &buffer) &&
              PY_RUN(&call, hetra_broadcast(group, buffer, root, call.stream));
  return done ? Py_NewRef(arguments[0]) : NULL;
}

PY_FUNCTION(all_reduce, "all_reduce", "($self, input, output=None, op='sum', *, stream=None)",
            "Combines the ranks' inputs, in place if there is no output.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[3]);
  pair views;
  hetra_operator op;
  bool done = group && py_to_operator(arguments[2], &op) &&
              borrow_in_place(&call, arguments, &views) &&
              PY_RUN(&call, hetra_all_reduce(group, views.input, views.output, op, call.stream));
  return result_if(done, &views);
}

PY_FUNCTION(
    reduce, "reduce", "($self, input, output=None, op='sum', root=0, *, stream=None)",
    "As all_reduce, for the root alone. The others' output is ignored, and they get None.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[4]);
  pair views;
  hetra_operator op;
  int32_t root = 0;
  bool done = group && py_to_operator(arguments[2], &op) &&
              py_to_int32("root", arguments[3], &root) &&
              (root == hetra_group_rank(group)
                   ? borrow_in_place(&call, arguments, &views)
                   : borrow_pair(&call, (PyObject *[]){arguments[0], NULL}, &views)) &&
              PY_RUN(&call, hetra_reduce(group, views.input, views.output, op, root, call.stream));
  return result_if(done, &views);
}

PY_FUNCTION(reduce_scatter, "reduce_scatter",
            "($self, input, output, op='sum', *, counts=None, stream=None)",
            "Each rank gets its part of the combined inputs. `counts` are the parts' elements.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[4]);
  pair views;
  hetra_operator op;
  int64_t counts[HETRA_MAX_GROUP_SIZE];
  bool done =
      group && py_to_operator(arguments[2], &op) &&
      to_counts("counts", arguments[3], group, counts) && borrow_pair(&call, arguments, &views) &&
      PY_RUN(&call, arguments[3]
                        ? hetra_reduce_scatter_uneven(group, views.input, counts, views.output, op,
                                                      call.stream)
                        : hetra_reduce_scatter(group, views.input, views.output, op, call.stream));
  return result_if(done, &views);
}

PY_FUNCTION(all_gather, "all_gather", "($self, input, output, *, counts=None, stream=None)",
            "Every output gets the ranks' inputs, end to end. `counts` are their elements.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[3]);
  pair views;
  int64_t counts[HETRA_MAX_GROUP_SIZE];
  bool done =
      group && to_counts("counts", arguments[2], group, counts) &&
      borrow_pair(&call, arguments, &views) &&
      PY_RUN(&call, arguments[2] ? hetra_all_gather_uneven(group, views.input, views.output, counts,
                                                           call.stream)
                                 : hetra_all_gather(group, views.input, views.output, call.stream));
  return result_if(done, &views);
}

PY_FUNCTION(
    gather, "gather", "($self, input, output=None, root=0, *, stream=None)",
    "As all_gather, for the root alone. The others' output is ignored, and they get None.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[3]);
  pair views;
  int32_t root = 0;
  if (!group || !py_to_int32("root", arguments[2], &root)) return NULL;
  PyObject *used[] = {arguments[0], root == hetra_group_rank(group) ? arguments[1] : NULL};
  bool done = borrow_pair(&call, used, &views) &&
              PY_RUN(&call, hetra_gather(group, views.input, views.output, root, call.stream));
  return result_if(done, &views);
}

PY_FUNCTION(scatter, "scatter", "($self, input, output, root=0, *, stream=None)",
            "Each rank gets its part of the root's input. The others' is ignored.") {
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[3]);
  pair views;
  int32_t root = 0;
  if (!group || !py_to_int32("root", arguments[2], &root)) return NULL;
  PyObject *used[] = {root == hetra_group_rank(group) ? arguments[0] : NULL, arguments[1]};
  bool done = borrow_pair(&call, used, &views) &&
              PY_RUN(&call, hetra_scatter(group, views.input, views.output, root, call.stream));
  return result_if(done, &views);
}

PY_FUNCTION(all_to_all, "all_to_all",
            "($self, input, output=None, *, input_counts=None, output_counts=None, stream=None)",
            "Part j of rank i's input becomes part i of rank j's output. The counts are the "
            "parts' elements. Equal parts are exchanged in place if there is no output.") {
  enum { INPUT_COUNTS = 2, OUTPUT_COUNTS, STREAM };
  PY_USE_GROUP(group, self);
  PY_CALL(call, arguments[STREAM]);
  pair views;
  int64_t sent[HETRA_MAX_GROUP_SIZE], received[HETRA_MAX_GROUP_SIZE];
  bool is_uneven = arguments[INPUT_COUNTS];
  bool done =
      group &&
      (is_uneven == !!arguments[OUTPUT_COUNTS] ||
       py_fail(PyExc_ValueError, "give both input_counts and output_counts, or neither")) &&
      to_counts("input_counts", arguments[INPUT_COUNTS], group, sent) &&
      to_counts("output_counts", arguments[OUTPUT_COUNTS], group, received) &&
      borrow_in_place(&call, arguments, &views) &&
      PY_RUN(&call, is_uneven ? hetra_all_to_all_uneven(group, views.input, sent, views.output,
                                                        received, call.stream)
                              : hetra_all_to_all(group, views.input, views.output, call.stream));
  return result_if(done, &views);
}

PyMethodDef py_collective_methods[] = {PY_ENTRY(barrier),        PY_ENTRY(broadcast),
                                       PY_ENTRY(all_reduce),     PY_ENTRY(reduce),
                                       PY_ENTRY(reduce_scatter), PY_ENTRY(all_gather),
                                       PY_ENTRY(gather),         PY_ENTRY(scatter),
                                       PY_ENTRY(all_to_all),     {NULL}};
