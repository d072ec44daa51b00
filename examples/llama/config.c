#include "config.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "file.h"

#define MAX_SIZE INT32_MAX  // so that the product of two sizes cannot overflow
#define MAX_LAYERS 4096
#define REQUIRED 0  // as a default

// transformers writes null for a setting that it leaves to its default.
static json_t *setting(const json_t *object, const char *key) {
  json_t *value = json_object_get(object, key);
  return json_is_null(value) ? NULL : value;
}

// As Python tests a value.
static bool is_truthy(const json_t *value) {
  return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) ||
         json_array_size(value) || json_object_size(value);
}

static hetra_status refuse_setting(const char *key, const json_t *value, const char *wanted) {
  if (!value) return REFUSE("%s is missing; it must be %s", key, wanted);
  char text[64] = "";
  if (json_dumpb(value, text, sizeof text - 1, JSON_ENCODE_ANY | JSON_COMPACT) >= sizeof text) {
    return REFUSE("%s must be %s", key, wanted);
  }
  return REFUSE("%s is %s; it must be %s", key, text, wanted);
}

static bool is_text(const json_t *value, const char *text) {
  return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

static bool is_whole(const json_t *value, double least) {
  double number = json_number_value(value);
  return json_is_number(value) && number >= least && number <= MAX_SIZE && number == floor(number);
}

static hetra_status read_size(const json_t *object, const char *key, int64_t usual, int64_t *size) {
  const json_t *value = setting(object, key);
  if (value ? !is_whole(value, 1) : usual == REQUIRED) {
    return refuse_setting(key, value, "a whole number from 1 to 2147483647");
  }
  *size = value ? (int64_t)json_number_value(value) : usual;
  return HETRA_OK;
}

// A size that transformers takes for Llama 7B's if its key is absent, but that may not be null.
static hetra_status read_dimension(const json_t *root, const char *key, int64_t usual,
                                   int64_t *size) {
  return read_size(root, key, json_object_get(root, key) ? REQUIRED : usual, size);
}

static hetra_status read_real(const json_t *object, const char *key, double usual, double *real) {
  const json_t *value = setting(object, key);
  double number = value ? json_number_value(value) : usual;
  if (number < FLT_MIN || number > FLT_MAX) {
    return refuse_setting(key, value, "a positive number in the range of f32");
  }
  *real = number;
  return HETRA_OK;
}

static hetra_status read_flag(const json_t *object, const char *key, bool *flag) {
  const json_t *value = setting(object, key);
  if (value && !json_is_boolean(value)) return refuse_setting(key, value, "true or false");
  *flag = json_is_true(value);
  return HETRA_OK;
}

// transformers goes by model_type, whatever class saved the folder. But the weights of a class with
// a head for another task would give nonsense.
static bool can_generate(const json_t *architecture) {
  const char *name = json_string_value(architecture);
  return name && (strstr(name, "CausalLM") || strstr(name, "Model"));
}

static hetra_status check_architecture(const json_t *root) {
  const json_t *value = setting(root, "model_type");
  if (!is_text(value, "llama")) {
    return refuse_setting("model_type", value, "\"llama\", the only architecture supported");
  }
  value = setting(root, "architectures");
  if (is_truthy(value) && !can_generate(json_array_get(value, 0))) {
    return refuse_setting("architectures", value, "[\"LlamaForCausalLM\"]");
  }
  value = setting(root, "hidden_act");
  if (value && !is_text(value, "silu") && !is_text(value, "swish")) {
    return refuse_setting("hidden_act", value, "\"silu\"");
  }
  value = setting(root, "is_causal");
  if (value && !is_truthy(value)) return refuse_setting("is_causal", value, "true");
  static const char *const unsupported[][2] = {
      {"quantization_config", "weights must be f32, f16 or bf16"},
      {"per_layer_config", "all layers must be alike"},
      {"configuration_files", "the settings must be in this file"},
      {"transformers_weights", "the weights must be in model.safetensors or its index"}};
  for (size_t i = 0; i < sizeof unsupported / sizeof *unsupported; i++) {
    if (!is_truthy(setting(root, unsupported[i][0]))) continue;
    return REFUSE("%s is set; %s", unsupported[i][0], unsupported[i][1]);
  }
  return HETRA_OK;
}

static hetra_status read_shape(const json_t *root, config *self) {
  HETRA_TRY(read_dimension(root, "vocab_size", 32000, &self->vocabulary));
  HETRA_TRY(read_size(root, "max_position_embeddings", 2048, &self->context));
  HETRA_TRY(read_dimension(root, "num_hidden_layers", 32, &self->layers));
  HETRA_TRY(read_dimension(root, "hidden_size", 4096, &self->hidden));
  HETRA_TRY(read_dimension(root, "intermediate_size", 11008, &self->intermediate));
  HETRA_TRY(read_dimension(root, "num_attention_heads", 32, &self->heads));
  HETRA_TRY(read_size(root, "num_key_value_heads", self->heads, &self->kv_heads));
  HETRA_TRY(read_size(root, "head_dim", self->hidden / self->heads, &self->head_size));
  if (self->layers > MAX_LAYERS) {
    return REFUSE("num_hidden_layers is %" PRId64 "; the limit is %d", self->layers, MAX_LAYERS);
  }
  if (self->heads % self->kv_heads != 0) {
    return REFUSE("num_key_value_heads (%" PRId64 ") does not divide num_attention_heads (%" PRId64
                  ")",
                  self->kv_heads, self->heads);
  }
  if (self->head_size % 2 != 0) {
    return REFUSE("head_dim is %" PRId64 "; rotary embeddings need it even", self->head_size);
  }
  return HETRA_OK;
}

static hetra_status read_rope(const json_t *root, int64_t context, rope *self) {
  // transformers 5 keeps everything in rope_parameters; before it, theta stood outside.
  const char *key = is_truthy(setting(root, "rope_scaling")) ? "rope_scaling" : "rope_parameters";
  const json_t *options = setting(root, key);
  if (options && !json_is_object(options)) return refuse_setting(key, options, "an object");

  *self = (rope){.factor = 1};
  HETRA_TRY(read_real(root, "rope_theta", 10000, &self->theta));
  HETRA_TRY(read_real(options, "rope_theta", self->theta, &self->theta));

  const json_t *part = setting(options, "partial_rotary_factor");
  if (!part) part = setting(root, "partial_rotary_factor");
  if (part && json_number_value(part) != 1) {
    return refuse_setting("partial_rotary_factor", part, "1");
  }

  const json_t *type = setting(options, "rope_type");
  if (!type) type = setting(options, "type");
  // Dynamic scaling begins beyond the context, where this decoder stops.
  if (!type || is_text(type, "default") || is_text(type, "dynamic")) return HETRA_OK;
  if (is_text(type, "linear")) return read_real(options, "factor", REQUIRED, &self->factor);
  if (!is_text(type, "llama3")) {
    return refuse_setting("rope_type", type, "\"default\", \"dynamic\", \"linear\" or \"llama3\"");
  }
  HETRA_TRY(read_real(options, "factor", REQUIRED, &self->factor));
  HETRA_TRY(read_real(options, "low_freq_factor", REQUIRED, &self->low_factor));
  HETRA_TRY(read_real(options, "high_freq_factor", REQUIRED, &self->high_factor));
  if (self->high_factor < self->low_factor) {
    return REFUSE("high_freq_factor (%g) is below low_freq_factor (%g)", self->high_factor,
                  self->low_factor);
  }
  // Unlike theta, this one is taken from outside if it is in both places.
  key = "original_max_position_embeddings";
  return read_size(setting(root, key) ? root : options, key, context, &self->original_context);
}

static hetra_status check_angles(const rope *self, int64_t context) {
  if ((double)context / fmin(self->theta, 1) / fmin(self->factor, 1) < FLT_MAX / 2) return HETRA_OK;
  return REFUSE("rope_theta (%g) and factor (%g) are so small that the angles overflow f32",
                self->theta, self->factor);
}

static hetra_status read_end_tokens(const json_t *root, config *self) {
  const json_t *value = setting(root, "eos_token_id");
  if (!value) return HETRA_OK;
  size_t count = json_is_array(value) ? json_array_size(value) : 1;
  if (count > MAX_END_TOKENS) {
    return REFUSE("eos_token_id has %zu tokens; the limit is %d", count, MAX_END_TOKENS);
  }
  for (size_t i = 0; i < count; i++) {
    const json_t *token = json_is_array(value) ? json_array_get(value, i) : value;
    if (!is_whole(token, -1)) {  // some models write -1 for "none"
      return refuse_setting("eos_token_id", value, "a token id or a list of them");
    }
    self->end_tokens[i] = (int64_t)json_number_value(token);
  }
  self->end_token_count = (int64_t)count;
  return HETRA_OK;
}

static void ignore(config *self, const char *name) {
  size_t used = strlen(self->ignored);
  (void)snprintf(self->ignored + used, sizeof self->ignored - used, "%s%s", used ? ", " : "", name);
}

// What transformers' generate() acts on. Temperature, top_p and the like come with do_sample.
static hetra_status read_generation(const json_t *root, config *self) {
  static const char *const off_at_one[] = {"num_beams", "repetition_penalty",
                                           "encoder_repetition_penalty", "guidance_scale"};
  static const char *const off_at_zero[] = {"do_sample",
                                            "penalty_alpha",
                                            "dola_layers",
                                            "constraints",
                                            "force_words_ids",
                                            "no_repeat_ngram_size",
                                            "encoder_no_repeat_ngram_size",
                                            "bad_words_ids",
                                            "sequence_bias",
                                            "suppress_tokens",
                                            "begin_suppress_tokens",
                                            "min_length",
                                            "min_new_tokens",
                                            "exponential_decay_length_penalty",
                                            "watermarking_config",
                                            "token_healing",
                                            "stop_strings",
                                            "max_time"};
  static const char *const tokens[] = {"forced_bos_token_id", "forced_eos_token_id"};
  for (size_t i = 0; i < sizeof off_at_one / sizeof *off_at_one; i++) {
    const json_t *value = setting(root, off_at_one[i]);
    if (value && json_number_value(value) != 1) ignore(self, off_at_one[i]);
  }
  for (size_t i = 0; i < sizeof off_at_zero / sizeof *off_at_zero; i++) {
    if (is_truthy(setting(root, off_at_zero[i]))) ignore(self, off_at_zero[i]);
  }
  for (size_t i = 0; i < sizeof tokens / sizeof *tokens; i++) {
    if (setting(root, tokens[i])) ignore(self, tokens[i]);
  }
  if (setting(root, "max_length")) self->length_limit = "max_length";
  if (setting(root, "max_new_tokens")) self->length_limit = "max_new_tokens";
  return read_end_tokens(root, self);
}

// Llama attends to everything, but transformers' cache forgets what lies outside such a window.
static void ignore_window(const json_t *root, const char *key, config *self) {
  const json_t *window = setting(root, key);
  if (window && json_number_value(window) < (double)self->context) ignore(self, key);
}

static hetra_status read_model(const json_t *root, config *self) {
  HETRA_TRY(check_architecture(root));
  HETRA_TRY(read_shape(root, self));
  HETRA_TRY(read_real(root, "rms_norm_eps", 1e-6, &self->norm_eps));
  HETRA_TRY(read_rope(root, self->context, &self->rope));
  HETRA_TRY(check_angles(&self->rope, self->context));
  HETRA_TRY(read_flag(root, "tie_word_embeddings", &self->tied_embeddings));
  HETRA_TRY(read_flag(root, "attention_bias", &self->attention_bias));
  HETRA_TRY(read_flag(root, "mlp_bias", &self->mlp_bias));
  ignore_window(root, "sliding_window", self);
  ignore_window(root, "attention_chunk_size", self);
  return read_end_tokens(root, self);
}

static hetra_status load(const char *folder, const char *name,
                         hetra_status (*reader)(const json_t *, config *), config *self) {
  json_t *root = NULL;
  HETRA_TRY(file_load_json(folder, name, &root));
  hetra_status status = reader(root, self);
  json_decref(root);
  if (status == HETRA_OK) return HETRA_OK;
  return hetra_fail(status, "%s/%s: %s", folder, name, hetra_error_message());
}

hetra_status config_load(const char *folder, config *self) {
  *self = (config){0};
  HETRA_TRY(load(folder, "config.json", read_model, self));
  if (file_exists(folder, "adapter_config.json")) ignore(self, "adapter_config.json");
  bool is_apart = file_exists(folder, "generation_config.json");
  return load(folder, is_apart ? "generation_config.json" : "config.json", read_generation, self);
}

bool config_is_end_token(const config *self, int64_t token) {
  for (int64_t i = 0; i < self->end_token_count; i++) {
    if (self->end_tokens[i] == token) return true;
  }
  return false;
}

float config_rope_frequency(const config *self, int64_t pair) {
  const rope *options = &self->rope;
  // In f32, as transformers does it: a position multiplies any difference.
  float frequency = 1 / powf((float)options->theta, (float)(2 * pair) / (float)self->head_size);
  double turns = (double)options->original_context * frequency / (2 * M_PI);
  if (turns <= options->low_factor) return frequency / (float)options->factor;
  if (turns >= options->high_factor) return frequency;
  double kept = (turns - options->low_factor) / (options->high_factor - options->low_factor);
  return (float)(frequency * (kept + (1 - kept) / options->factor));
}
