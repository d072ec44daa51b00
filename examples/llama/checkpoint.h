// A model's weights on disk: model.safetensors, or the files that its index names.
//
// A safetensors file is the length of its header in 8 little-endian bytes, the header, and the
// tensors' bytes. The header is JSON: {name: {"dtype", "shape", "data_offsets": [begin, end]}}.
// None of it is trusted.
#ifndef LLAMA_CHECKPOINT_H
#define LLAMA_CHECKPOINT_H

#include "file.h"

typedef struct checkpoint checkpoint;

// A tensor whose bytes are known to lie in its file. Valid until the checkpoint is closed.
typedef struct stored_tensor {
  const file *file;
  int64_t offset;
  hetra_dtype dtype;  // f32, f16 or bf16
} stored_tensor;

// Reads and checks every header. `folder` must outlive the checkpoint.
HETRA_MUST_CHECK hetra_status checkpoint_open(const char *folder, checkpoint **opened);
void checkpoint_close(checkpoint *self);

bool checkpoint_has(const checkpoint *self, const char *name);

// Fails unless the tensor is there, with this shape.
HETRA_MUST_CHECK hetra_status checkpoint_find(const checkpoint *self, const char *name,
                                              int32_t rank, const int64_t *shape,
                                              stored_tensor *found);

#endif
