// Sized structs from other versions of the headers. tools/abi.py checks the layouts themselves.
#include "hetra/backend.h"
#include "support/mock_backend.h"
#include "support/problem.h"
#include "support/test.h"

#define NEWER(type) \
  struct {          \
    type known;     \
    int64_t added;  \
  }

TEST(a_newer_programs_options_are_accepted_unless_they_set_an_unknown_field) {
  problem *call = problem_create((recipe){.dtype = HETRA_F32, .tokens = 2, .hidden = 9}, 0, 1);
  NEWER(hetra_norm) norm = {call->norm, 1};
  norm.known.struct_size = sizeof norm;
  assert_fails(hetra_add_rms_norm(&call->input.view, &norm.known, NULL), HETRA_ERROR_INCOMPATIBLE,
               "hetra_norm");
  assert_buffer_untouched(call->norm_out);
  norm.added = 0;
  assert_ok(hetra_add_rms_norm(&call->input.view, &norm.known, NULL));
  problem_finish(call, HETRA_PATTERN_RESIDUAL_RMS_NORM);
}

TEST(a_newer_back_ends_extra_slots_are_ignored) {
  NEWER(hetra_backend) table = {mock_table("newer"), 1};
  table.known.struct_size = sizeof table;
  assert_ok(hetra_backend_register(&table.known, NULL));
}

TEST(a_newer_programs_extra_outputs_are_zeroed) {
  NEWER(hetra_backend_info) info = {{.struct_size = sizeof info}, -1};
  assert_ok(hetra_backend_get_info(HETRA_DEVICE_CPU, &info.known));
  assert_string_equal(info.known.name, "cpu");
  assert_int_equal(info.known.struct_size, sizeof info);
  assert_int_equal(info.added, 0);
}

TEST(a_table_shorter_than_the_first_releases_is_refused) {
  hetra_backend table = mock_table("short");
  table.struct_size = offsetof(hetra_backend, capture_is_alive);
  assert_invalid(hetra_backend_register(&table, NULL), "hetra_backend.struct_size");
  table.struct_size += sizeof table.capture_is_alive;
  assert_ok(hetra_backend_register(&table, NULL));
}

TEST(a_forgotten_or_wild_struct_size_is_refused_by_name) {
  const size_t sizes[] = {0, sizeof(size_t), SIZE_MAX};
  FOR_EACH (size, sizes) {
    problem *call = problem_create((recipe){.dtype = HETRA_F32, .tokens = 2, .hidden = 9}, 0, 1);
    call->norm.struct_size = *size;
    assert_invalid(hetra_add_rms_norm(&call->input.view, &call->norm, NULL),
                   "hetra_norm.struct_size");
    problem_abandon(call);
    hetra_backend_info info = {.struct_size = *size};
    assert_invalid(hetra_backend_get_info(0, &info), "hetra_backend_info.struct_size");
    hetra_backend table = mock_table("mock");
    table.struct_size = *size;
    assert_invalid(hetra_backend_register(&table, NULL), "hetra_backend.struct_size");
  }
}
