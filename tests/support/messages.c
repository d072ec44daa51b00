#include "support/messages.h"

static int32_t element(int32_t key, int64_t i) {
  return (int32_t)((uint32_t)key * 1000003U + (uint32_t)i);
}

hetra_view message(int32_t key, int64_t count) {
  int32_t *data = allocate((size_t)count + 1, sizeof *data);
  for (int64_t i = 0; i < count; i++) data[i] = element(key, i);
  return hetra_view_1d(data, HETRA_I32, count);
}

void check_and_free(hetra_view view, int32_t key) {
  const int32_t *data = view.data;
  for (int64_t i = 0; i < view.shape[0]; i++) {
    assert_that(data[i] == element(key, i), "element %" PRId64 " of message %d is %d", i, key,
                data[i]);
  }
  assert_int_equal(data[view.shape[0]], 0);
  free(view.data);
}

void send_key(member *self, int32_t key, int64_t count, int32_t to, int32_t tag) {
  hetra_view view = message(key, count);
  assert_ok(hetra_send(self->group, &view, to, tag, NULL));
  free(view.data);
}

void receive_key(member *self, int32_t key, int64_t count, int32_t from, int32_t tag) {
  hetra_view view = message(-1, count);
  int32_t sender = -7;
  assert_ok(hetra_receive(self->group, &view, from, tag, &sender, NULL));
  assert_int_equal(sender, from);
  check_and_free(view, key);
}

transfer begin_send(member *self, int32_t key, int64_t count, int32_t to, int32_t tag) {
  transfer begun = {message(key, count)};
  hetra_message what = {sizeof what, &begun.view, to, tag};
  assert_ok(hetra_send_async(self->group, &what, NULL, &begun.future));
  return begun;
}

transfer begin_receive(member *self, int64_t count, int32_t from, int32_t tag) {
  transfer begun = {message(-1, count)};
  hetra_message what = {sizeof what, &begun.view, from, tag};
  assert_ok(hetra_receive_async(self->group, &what, NULL, &begun.future));
  return begun;
}

hetra_status end_transfer(transfer pending, int32_t key) {
  hetra_status status = hetra_future_synchronize(pending.future, HETRA_NO_TIMEOUT, NULL);
  hetra_future_release(pending.future);
  check_and_free(pending.view, key);
  return status;
}

static void note_completion(void *counter, hetra_status outcome, hetra_tensor *value) {
  (void)outcome, (void)value;
  atomic_fetch_add((atomic_int *)counter, 1);
}

void watch_future(hetra_future *future) {
  atomic_int completions = 0;
  assert_ok(hetra_future_on_completion(future, note_completion, &completions));
  await_count(&completions, 1);
}
