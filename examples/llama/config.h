// A model's config.json, with the defaults of transformers' LlamaConfig.
#ifndef LLAMA_CONFIG_H
#define LLAMA_CONFIG_H

#include <hetra/hetra.h>

#define MAX_END_TOKENS 32

// Wavelengths above `original_context / low_factor` are stretched by `factor`, those below
// `original_context / high_factor` are kept, and those between are blended. That is Llama 3's
// scaling; linear scaling stretches them all, and has no original context.
typedef struct rope {
  double theta;
  double factor, low_factor, high_factor;
  int64_t original_context;
} rope;

typedef struct config {
  int64_t vocabulary, context;
  int64_t layers, hidden, intermediate;
  int64_t heads, kv_heads, head_size;
  double norm_eps;
  rope rope;
  bool tied_embeddings, attention_bias, mlp_bias;
  int64_t end_tokens[MAX_END_TOKENS];  // generation_config.json's, if it has any
  int64_t end_token_count;
  char ignored[1024];        // lists what would make transformers generate other tokens
  const char *length_limit;  // the setting that would end its answer, or NULL
} config;

// Refuses, by name, any setting under which this decoder would not compute the logits that
// transformers does. One that only picks other tokens from them is listed in `ignored`.
HETRA_MUST_CHECK hetra_status config_load(const char *folder, config *self);

bool config_is_end_token(const config *self, int64_t token);

// Radians per position for one of the head_size / 2 pairs of a head's elements.
float config_rope_frequency(const config *self, int64_t pair);

#endif
