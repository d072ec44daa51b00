// Fuzz targets. Each gives a line of text to something that the product parses, asserts whatever
// must hold of the outcome, and returns the product's status. cases/NAME.txt has its seeds and
// findings, which say what the text means.
#ifndef HETRA_TESTS_FUZZ_TARGET_H
#define HETRA_TESTS_FUZZ_TARGET_H

#include "support/test.h"

// An integer in a struct, which "name=value" sets. A list of them ends with one that has no name.
typedef struct field {
  const char *name;
  size_t offset, size;
} field;

#define FIELD(type, name, member) \
  { name, offsetof(type, member), sizeof(((type *)0)->member) }

typedef struct fuzz_target {
  const char *name;
  hetra_status (*run)(char *text);
  const field *fields;  // that the mutator may add; may be NULL
} fuzz_target;

// clang-format off
#define FUZZ_TARGETS(X) \
  X(environment) X(device) X(dtype) X(json) X(dlpack) X(random_state) X(group_id) X(event_handle) \
  X(system_files) X(bootstrap_root) X(bootstrap_client) X(frames) X(llama_config) X(llama_weights)
// clang-format on

#define DECLARE_TARGET(name) extern const fuzz_target name##_target;
FUZZ_TARGETS(DECLARE_TARGET)

// Turns each \xNN into its byte and runs the target. Whatever the input, no descriptor may be left
// open, and a refusal must have a known status and a message of its own.
hetra_status run_target(const fuzz_target *target, const char *input, size_t size);

// Applies each "name=value" among the words of `text`, and passes over the others.
void set_fields(void *record, const field *fields, const char *text);

// Whether `text` is a whole number from `lowest` to `highest` in plain digits, which it then gives.
bool is_decimal(const char *text, uint64_t lowest, uint64_t highest, uint64_t *value);

#endif
