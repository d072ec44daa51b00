// The identity cache: the last few results of functions, found by which tensors they were given
// rather than by the values in them. Any thread may use any cache.
#ifndef HETRA_IDENTITY_CACHE_H
#define HETRA_IDENTITY_CACHE_H

#include "hetra/function.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_identity_cache hetra_identity_cache;

// It keeps the `capacity` results that were used last; 0 means 4. The caller owns one reference.
HETRA_CALL hetra_status hetra_identity_cache_create(int32_t capacity, hetra_identity_cache **cache);

// All accept NULL.
HETRA_API hetra_identity_cache *hetra_identity_cache_retain(hetra_identity_cache *cache);
HETRA_API void hetra_identity_cache_release(hetra_identity_cache *cache);
HETRA_API void hetra_identity_cache_clear(hetra_identity_cache *cache);

// Gives a reference to each of the function's outputs, ready for the current stream of its device.
//
// The function is not called if a kept result had the same function, options, current device and
// autocast state, and the same views of the same tensors, and each of its inputs and outputs has
// the same hetra_view_stamp. A result keeps its inputs alive, so their addresses cannot be
// recycled. A call with an input that has no stamp is always made, and never kept. So is one made
// while the current device's stream, or an input's, is being captured into a graph.
HETRA_CALL hetra_status hetra_identity_cache_call(hetra_identity_cache *cache,
                                                  const hetra_invocation *invocation,
                                                  hetra_tensor **outputs);

HETRA_END_DECLARATIONS

#endif
