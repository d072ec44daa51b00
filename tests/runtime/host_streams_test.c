// The streams and events that a back end gets by leaving their slots empty.
#include "support/mock_backend.h"
#include "support/streams.h"

static hetra_device device_without_streams(const char *name, int32_t index) {
  hetra_backend table = mock_table(name);
  table.device_start = NULL;
  table.device_synchronize = NULL;
  table.stream_submit = NULL;
  table.stream_query = NULL;
  table.stream_synchronize = NULL;
  return mock_register(table, index);
}

TEST(a_device_waits_for_its_own_host_streams_and_no_others) {
  hetra_device first = device_without_streams("first", 0);
  hetra_device others[] = {{first.type, 1}, device_without_streams("second", 0), hetra_cpu(0)};
  hetra_stream *stream;
  gate closed = 0;
  assert_ok(hetra_default_stream(first, &stream));
  block_until_open(stream, &closed);
  assert_ok(hetra_stream_launch(stream, give_up, "on purpose"));
  FOR_EACH (other, others) {
    assert_ok(hetra_default_stream(*other, &stream));
    assert_ok(hetra_device_synchronize(*other));
  }
  open_gate(&closed);
  assert_fails(hetra_device_synchronize(first), HETRA_ERROR_ABORTED, "on purpose");
}

TEST(a_host_stream_refuses_an_argument_that_it_cannot_hold) {
  static char argument[8 * HETRA_MAX_TASK_ARGUMENT];
  const hetra_backend *host = hetra_host_streams();
  hetra_task task = {increment};
  void *stream;
  assert_ok(host->stream_create(-1, 0, &stream));
  assert_ok(host->stream_submit(stream, task, argument, sizeof argument / 4));
  assert_invalid(host->stream_submit(stream, task, argument, sizeof argument), "32768 bytes");
  assert_ok(host->stream_synchronize(stream));
  host->stream_destroy(stream);
}
