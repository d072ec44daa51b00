// Scenarios of non-blocking messages and the exchange.
#include "faults/scenarios/devices.h"

#define LONG 40000  // elements: too many to be sent eagerly

// For two ranks. The tensors outlast whatever is pending, since each message keeps its own.
static hetra_status pass_messages(member *self, hetra_device device) {
  hetra_group *group = self->group;
  int32_t peer = 1 - self->rank;
  float last[2];
  OWNED(hetra_stream, stream);
  OWNED(hetra_tensor, ours);
  OWNED(hetra_tensor, theirs);
  OWNED(hetra_future, short_send);
  OWNED(hetra_future, long_send);
  OWNED(hetra_future, long_receive);
  STEP(hetra_stream_create(device, 0, &stream));
  HETRA_SCOPED_STREAM_GUARD(guard);
  STEP(hetra_stream_guard_enter(&guard, stream));
  STEP(hetra_tensor_create(device, HETRA_F32, 1, (int64_t[]){LONG}, &ours));
  STEP(hetra_tensor_create(device, HETRA_F32, 1, (int64_t[]){LONG}, &theirs));
  const hetra_view *from = hetra_tensor_view(ours), *to = hetra_tensor_view(theirs);
  hetra_view head, middle, tail;
  STEP(hetra_view_slice(from, 0, 0, 1, 1, &head));
  STEP(hetra_view_slice(to, 0, LONG - 2, LONG - 1, 1, &middle));
  STEP(hetra_view_slice(to, 0, LONG - 2, LONG, 1, &tail));
  STEP(hetra_fill(self->rank + 1, from, stream));
  // The short message comes unexpected.
  hetra_message early = {sizeof early, &head, peer, 1}, late = {sizeof late, &middle, peer, 1};
  hetra_message out = {sizeof out, from, peer, 2}, in = {sizeof in, to, peer, 2};
  TRY(hetra_send_async(group, &early, stream, &short_send));
  TRY(hetra_send_async(group, &out, stream, &long_send));
  TRY(hetra_receive_async(group, &in, stream, &long_receive));
  TRY(hetra_future_synchronize(long_receive, HETRA_NO_TIMEOUT, NULL));
  TRY(hetra_future_synchronize(long_send, HETRA_NO_TIMEOUT, NULL));
  TRY(hetra_future_synchronize(short_send, HETRA_NO_TIMEOUT, NULL));
  STEP(hetra_fill(0, &middle, stream));
  TRY(hetra_exchange(group, 0, NULL, 1, &late, stream));
  TRY(hetra_exchange(group, 1, &early, 1, &late, stream));
  STEP(hetra_copy(&tail, FLOATS(last), stream));
  TRY(hetra_stream_synchronize(stream));
  assert_floats(last, (float)peer + 1, (float)peer + 1);
  return HETRA_OK;
}

SCENARIO(messages, .size = 2, .symmetric = true) { return pass_messages(self, hetra_cpu(0)); }

SCENARIO(messages_across_hosts, .size = 2, .hosts = "ab", .symmetric = true) {
  return pass_messages(self, hetra_cpu(0));
}

SCENARIO(messages_on_a_device, attach_plain_device, .size = 2, .symmetric = true) {
  return pass_messages(self, attached(self->rank));
}
