// Autocast: a scope in which operations get their inputs in the precision that suits them.
//
// The state belongs to the thread. Scopes nest, and are left in reverse order on the thread that
// entered them. It affects the operations that ask, by calling hetra_autocast_inputs.
#ifndef HETRA_AUTOCAST_H
#define HETRA_AUTOCAST_H

#include "hetra/function.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_autocast_state {
  bool enabled;
  hetra_dtype dtype;  // the lower precision: f16 or bf16; ignored unless enabled
  bool cache_enabled;
} hetra_autocast_state;

// The fields are private. Zero it before its first use.
typedef struct hetra_autocast_guard {
  hetra_autocast_state saved;
  bool entered;
} hetra_autocast_guard;

// Outside any scope: not enabled, f16, cache enabled.
HETRA_API hetra_autocast_state hetra_autocast_current(void);

// Entering an entered guard changes the state again, and leaving still restores the first. Leaving
// a zeroed guard does nothing. Leaving the outermost scope drops the cached casts.
HETRA_CALL hetra_status hetra_autocast_guard_enter(hetra_autocast_guard *guard,
                                                   hetra_autocast_state state);
HETRA_API void hetra_autocast_guard_leave(hetra_autocast_guard *guard);

#define HETRA_SCOPED_AUTOCAST_GUARD(name) \
  hetra_autocast_guard name               \
      __attribute__((cleanup(hetra_autocast_guard_leave))) = {{false, HETRA_F16, false}, false}

// Drops the thread's cached casts now.
HETRA_API void hetra_autocast_clear_cache(void);

// ---- For the author of an operation

typedef enum hetra_cast_policy {
  HETRA_CAST_LOWER = 1,   // to the scope's dtype, as for a matrix product
  HETRA_CAST_F32 = 2,     // as for a softmax
  HETRA_CAST_WIDEST = 3,  // to the narrowest that holds every input's values: f32 for f16 and bf16
} hetra_cast_policy;

// Keeps the casts of one operation. The field is private. Zero it before its first use.
typedef struct hetra_casts {
  hetra_tensor *tensors[HETRA_MAX_ARGUMENTS];
} hetra_casts;

// `inputs` has the addresses of the operation's view pointers. If autocast is enabled, each that
// needs it is pointed at a dense cast, made in stream order and valid until `casts` is released.
// NULL views, f64, integers and bool are left alone, and on failure all are.
//
// The cast of a tensor is cached, and so shared with other calls, until its hetra_view_stamp or the
// cast's changes. Memory with no stamp is cast each time. Casting a host input blocks if `stream`
// is another device's.
HETRA_CALL hetra_status hetra_autocast_inputs(hetra_casts *casts, hetra_cast_policy policy,
                                              int32_t count, const hetra_view **const *inputs,
                                              hetra_stream *stream);

// Their memory stays until the stream has passed the work queued so far.
HETRA_API void hetra_casts_release(hetra_casts *casts);

#define HETRA_SCOPED_CASTS(name) \
  hetra_casts name __attribute__((cleanup(hetra_casts_release))) = {{NULL}}

HETRA_END_DECLARATIONS

#endif
