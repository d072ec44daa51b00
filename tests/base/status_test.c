#include "base/os/error.h"
#include "support/system.h"
#include "support/test.h"

TEST(every_status_has_a_name_of_its_own) {
  const char *unknown = hetra_status_name((hetra_status)1000);
  for (int status = HETRA_OK; status <= HETRA_ERROR_NO_TRANSPORT; status++) {
    const char *name = hetra_status_name((hetra_status)status);
    assert_string_not_equal(name, unknown);
    for (int other = HETRA_OK; other < status; other++) {
      assert_string_not_equal(name, hetra_status_name((hetra_status)other));
    }
  }
}

static void *fail_elsewhere(void *unused) {
  assert_string_equal(hetra_error_message(), "");
  assert_fails(hetra_fail(HETRA_ERROR_BUSY, "theirs"), HETRA_ERROR_BUSY, "theirs");
  return unused;
}

TEST(a_message_belongs_to_its_thread_and_may_quote_the_one_before) {
  assert_fails(hetra_fail(HETRA_ERROR_SYSTEM, "cause %d", 7), HETRA_ERROR_SYSTEM, "cause 7");
  join_thread(start_thread(fail_elsewhere, NULL));
  assert_fails(hetra_fail(HETRA_ERROR_ABORTED, "effect of %s", hetra_error_message()),
               HETRA_ERROR_ABORTED, "effect of cause 7");
}

TEST(an_enormous_message_is_cut_short) {
  assert_fails(hetra_fail(HETRA_ERROR_SYSTEM, "start%0100000d", 1), HETRA_ERROR_SYSTEM, "start000");
  assert_true(strlen(hetra_error_message()) < 100000);
}

static void fail_in_passing(void) {
  assert_int_equal(hetra_fail(HETRA_ERROR_BUSY, "in passing"), HETRA_ERROR_BUSY);
}

TEST(clean_up_within_clean_up_leaves_the_cause_alone) {
  assert_fails(hetra_fail(HETRA_ERROR_SYSTEM, "cause"), HETRA_ERROR_SYSTEM, "cause");
  hetra_messages_mute();
  hetra_messages_mute();
  hetra_messages_unmute();
  fail_in_passing();
  hetra_messages_unmute();
  assert_string_equal(hetra_error_message(), "cause");
}

static hetra_status clean_up_and_fail_silently(void *unused) {
  (void)unused;
  hetra_saved_message saved;
  hetra_message_save(&saved);
  fail_in_passing();
  hetra_message_restore(&saved);
  assert_string_equal(hetra_error_message(), "stale");
  return HETRA_ERROR_ABORTED;
}

TEST(a_restored_message_is_not_taken_for_a_host_functions_own) {
  assert_fails(hetra_fail(HETRA_ERROR_SYSTEM, "stale"), HETRA_ERROR_SYSTEM, "stale");
  assert_fails(hetra_stream_launch(NULL, clean_up_and_fail_silently, NULL), HETRA_ERROR_ABORTED,
               "left no message");
}

TEST(retain_and_release_accept_null) {
  hetra_stream_release(NULL);
  hetra_event_release(NULL);
  hetra_tensor_release(NULL);
  hetra_group_release(NULL);
  hetra_workspace_release(NULL);
  assert_null(hetra_stream_retain(NULL));
  assert_null(hetra_event_retain(NULL));
  assert_null(hetra_tensor_retain(NULL));
  assert_null(hetra_group_retain(NULL));
  assert_null(hetra_workspace_retain(NULL));
  assert_null(hetra_tensor_view(NULL));
  assert_int_equal(hetra_group_rank(NULL), -1);
  assert_int_equal(hetra_group_size(NULL), -1);
}

TEST(a_null_argument_is_named) {
  hetra_device device;
  bool done;
  assert_invalid(hetra_device_parse(NULL, &device), "text");
  assert_invalid(hetra_device_parse("cpu", NULL), "device");
  assert_invalid(hetra_device_get_properties(hetra_cpu(0), NULL), "hetra_device_properties");
  assert_invalid(hetra_device_guard_enter(NULL, hetra_cpu(0)), "guard");
  assert_invalid(hetra_stream_create(hetra_cpu(0), 0, NULL), "stream");
  assert_invalid(hetra_stream_query(NULL, NULL), "idle");
  assert_invalid(hetra_set_stream(NULL), "stream");
  assert_invalid(hetra_event_create(0, NULL), "event");
  assert_invalid(hetra_event_record(NULL, NULL), "event");
  assert_invalid(hetra_event_query(NULL, &done), "event");
  assert_invalid(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 0, NULL, NULL), "tensor");
  assert_invalid(hetra_add_rms_norm(NULL, NULL, NULL), "input");
  assert_invalid(hetra_group_create(NULL, NULL), "group");
  assert_invalid(hetra_group_id_create(NULL), "id");
  assert_invalid(hetra_group_status(NULL), "group");
  assert_invalid(hetra_barrier(NULL, NULL), "group");
  assert_invalid(hetra_workspace_create(NULL, NULL, NULL), "NULL");
  assert_invalid(hetra_all_reduce_fused(NULL, NULL, NULL), "NULL");
}
