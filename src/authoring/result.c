#include "authoring/result.h"

static hetra_status mark(hetra_stream *stream, hetra_event **event) {
  if (stream->is_inline || !stream->table->event_create) return hetra_stream_synchronize(stream);
  HETRA_TRY(hetra_event_create(0, event));
  hetra_status status = hetra_event_record(*event, stream);
  if (status != HETRA_OK) hetra_event_release(*event);
  return status;
}

hetra_status hetra_result_keep(hetra_tensor *tensor, hetra_stream *stream, hetra_result *result) {
  const hetra_view *view = hetra_tensor_view(tensor);
  hetra_event *computed = NULL;
  if (view) {
    HETRA_TRY(hetra_stream_resolve_on(view->device, &stream));
    HETRA_TRY(mark(stream, &computed));
  }
  *result = (hetra_result){hetra_tensor_retain(tensor), hetra_view_stamp(view), computed};
  return HETRA_OK;
}

void hetra_result_drop(hetra_result *result) {
  hetra_event_release(result->computed);
  hetra_tensor_release(result->tensor);
}

bool hetra_result_is_good(const hetra_result *result) {
  bool done;
  if (!result->tensor) return true;
  return result->stamp && hetra_view_stamp(hetra_tensor_view(result->tensor)) == result->stamp &&
         (!result->computed || hetra_event_query(result->computed, &done) == HETRA_OK);
}

hetra_status hetra_result_use(const hetra_result *result, hetra_stream *stream) {
  const hetra_view *view = hetra_tensor_view(result->tensor);
  if (!view) return HETRA_OK;
  HETRA_TRY(hetra_stream_resolve_on(view->device, &stream));
  if (result->computed) HETRA_TRY(hetra_stream_wait_event(stream, result->computed));
  return hetra_view_record_stream(view, stream);
}
