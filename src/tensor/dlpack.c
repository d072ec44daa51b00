#include "hetra/dlpack.h"

#include "base/os/heap.h"
#include "tensor/tensor.h"
#include "tensor/view.h"

// DLDeviceType: the host's memory, plain or pinned by a driver.
enum { DEVICE_CPU = 1, DEVICE_CUDA_HOST = 3, DEVICE_ROCM_HOST = 11 };

// DLDataTypeCode.
enum { INT = 0, UINT = 1, FLOAT = 2, BFLOAT = 4, BOOLEAN = 6, E4M3FN = 10, E5M2 = 12, E2M1FN = 17 };
enum { PADDED = 1 << 2 };  // a flag: each element of less than a byte has a byte to itself

static const uint8_t codes[HETRA_LAST_DTYPE + 1] = {
    [HETRA_F32] = FLOAT,   [HETRA_F16] = FLOAT, [HETRA_BF16] = BFLOAT,  [HETRA_F64] = FLOAT,
    [HETRA_E4M3] = E4M3FN, [HETRA_E5M2] = E5M2, [HETRA_I8] = INT,       [HETRA_I16] = INT,
    [HETRA_I32] = INT,     [HETRA_I64] = INT,   [HETRA_U8] = UINT,      [HETRA_U16] = UINT,
    [HETRA_U32] = UINT,    [HETRA_U64] = UINT,  [HETRA_BOOL] = BOOLEAN, [HETRA_E2M1X2] = E2M1FN};

static hetra_dlpack_dtype describe_dtype(hetra_dtype dtype) {
  uint16_t lanes = dtype == HETRA_E2M1X2 ? 2 : 1;
  return (hetra_dlpack_dtype){codes[dtype], (uint8_t)(8 * hetra_dtype_size(dtype) / lanes), lanes};
}

// ---- Out

typedef struct exported {
  union {
    hetra_dlpack_versioned versioned;
    hetra_dlpack_legacy legacy;
  } as;
  hetra_tensor *tensor;
  hetra_view view;  // a copy, as DLPack's shape and strides are not const
} exported;

static void free_exported(exported *out) {
  if (!out) return;
  atomic_fetch_add(&hetra_tensor_view(out->tensor)->storage->exports_ended, 1);
  hetra_tensor_release(out->tensor);
  hetra_heap_free(out);
}

static void free_versioned(struct DLManagedTensorVersioned *self) {
  free_exported((exported *)self);
}

static void free_legacy(struct DLManagedTensor *self) { free_exported((exported *)self); }

static hetra_dlpack_tensor describe_view(hetra_view *view) {
  hetra_dlpack_tensor described = {
      .device_type = hetra_driver_of(view->device)->table.dlpack_type,
      // To other libraries the host is one device.
      .device_id = view->device.type == HETRA_DEVICE_CPU ? 0 : view->device.index,
      .ndim = view->rank,
      .dtype = describe_dtype(view->dtype),
      .shape = view->shape,
      .strides = view->strides};
  for (int32_t i = 0; i < view->rank; i++) {
    if (view->shape[i] == 0) return described;  // DLPack wants no data for no elements
  }
  // Some consumers ignore byte_offset, so only a handle gets one.
  bool is_address = hetra_device_has_addresses(view->device);
  described.data = is_address ? hetra_view_address(view) : view->data;
  described.byte_offset = is_address ? 0 : (uint64_t)view->offset;
  return described;
}

static hetra_dlpack_tensor describe(exported *out) {
  out->view = *hetra_tensor_view(out->tensor);
  return describe_view(&out->view);
}

static hetra_status check_has_dlpack(hetra_device device) {
  const hetra_backend *table = &hetra_driver_of(device)->table;
  return table->dlpack_type > 0 ? HETRA_OK : HETRA_UNSUPPORTED(table, "DLPack");
}

hetra_status hetra_view_to_dlpack(hetra_view *view, hetra_dlpack_tensor *described) {
  HETRA_REQUIRE(view);
  HETRA_REQUIRE(described);
  int64_t count;
  HETRA_TRY(hetra_view_check_shape("view", view, &count));
  HETRA_TRY(hetra_device_check(view->device));
  HETRA_TRY(check_has_dlpack(view->device));
  *described = describe_view(view);
  return HETRA_OK;
}

static hetra_status hand_over(hetra_stream *stream, void *consumer) {
  if (!consumer || !hetra_device_equal(stream->device, hetra_stream_device(consumer))) {
    return hetra_stream_synchronize(stream);
  }
  return stream == consumer ? HETRA_OK : hetra_stream_wait_stream(consumer, stream);
}

static hetra_status begin_export(hetra_tensor *tensor, hetra_stream *consumer, exported **out) {
  const hetra_view *view = hetra_tensor_view(tensor);
  const hetra_backend *table = &hetra_driver_of(view->device)->table;
  HETRA_TRY(check_has_dlpack(view->device));
  if (consumer) HETRA_TRY(hetra_stream_resolve_on(view->device, &consumer));
  if (view->device.type == HETRA_DEVICE_CPU || !table->event_create) consumer = NULL;
  hetra_stream *current;
  HETRA_TRY(hetra_current_stream(view->device, &current));
  HETRA_TRY(hand_over(current, consumer));
  HETRA_TRY(hetra_storage_visit_streams(view->storage, hand_over, consumer));
  if (consumer) HETRA_TRY(hetra_storage_use(view->storage, consumer));
  *out = HETRA_NEW(exported);
  if (!*out) return HETRA_ERROR_OUT_OF_MEMORY;
  (*out)->tensor = hetra_tensor_retain(tensor);
  atomic_fetch_add(&view->storage->exports_begun, 1);
  return HETRA_OK;
}

hetra_status hetra_tensor_to_dlpack(hetra_tensor *tensor, hetra_stream *consumer,
                                    struct DLManagedTensorVersioned **managed) {
  HETRA_REQUIRE(tensor);
  HETRA_REQUIRE(managed);
  exported *out;
  HETRA_TRY(begin_export(tensor, consumer, &out));
  out->as.versioned = (hetra_dlpack_versioned){
      .major = HETRA_DLPACK_MAJOR,
      .minor = HETRA_DLPACK_MINOR,
      .manager_ctx = out,
      .deleter = free_versioned,
      .flags = hetra_view_is_read_only(hetra_tensor_view(tensor)) ? HETRA_DLPACK_READ_ONLY : 0,
      .dl_tensor = describe(out)};
  *managed = (struct DLManagedTensorVersioned *)out;
  return HETRA_OK;
}

hetra_status hetra_tensor_to_legacy_dlpack(hetra_tensor *tensor, hetra_stream *consumer,
                                           struct DLManagedTensor **managed) {
  HETRA_REQUIRE(tensor);
  HETRA_REQUIRE(managed);
  if (hetra_view_is_read_only(hetra_tensor_view(tensor))) {
    return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                      "the tensor is read-only, which only the versioned form of DLPack can say");
  }
  exported *out;
  HETRA_TRY(begin_export(tensor, consumer, &out));
  out->as.legacy = (hetra_dlpack_legacy){describe(out), out, free_legacy};
  *managed = (struct DLManagedTensor *)out;
  return HETRA_OK;
}

// ---- In

static const char *code_name(uint8_t code) {
  static const char names[][20] = {"int",
                                   "uint",
                                   "float",
                                   "opaque handle",
                                   "bfloat",
                                   "complex",
                                   "bool",
                                   "float8_e3m4",
                                   "float8_e4m3",
                                   "float8_e4m3b11fnuz",
                                   "float8_e4m3fn",
                                   "float8_e4m3fnuz",
                                   "float8_e5m2",
                                   "float8_e5m2fnuz",
                                   "float8_e8m0fnu",
                                   "float6_e2m3fn",
                                   "float6_e3m2fn",
                                   "float4_e2m1fn"};
  return code < HETRA_COUNT_OF(names) ? names[code] : "unknown";
}

static hetra_status find_dtype(hetra_dlpack_dtype theirs, hetra_dtype *dtype) {
  for (hetra_dtype candidate = HETRA_F32; candidate <= HETRA_LAST_DTYPE; candidate++) {
    hetra_dlpack_dtype ours = describe_dtype(candidate);
    if (ours.code != theirs.code || ours.bits != theirs.bits || ours.lanes != theirs.lanes)
      continue;
    *dtype = candidate;
    return HETRA_OK;
  }
  return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                    "Hetra has no dtype for DLPack's %s (code %d, bits %d, lanes %d)",
                    code_name(theirs.code), theirs.code, theirs.bits, theirs.lanes);
}

static hetra_status find_device(const hetra_dlpack_tensor *theirs, hetra_device *device) {
  int32_t wanted = theirs->device_type;
  if (wanted == DEVICE_CPU || wanted == DEVICE_CUDA_HOST || wanted == DEVICE_ROCM_HOST) {
    *device = hetra_cpu(0);
    return HETRA_OK;
  }
  for (hetra_device_type type = 0; wanted > 0 && type < hetra_backend_count(); type++) {
    if (hetra_driver_find(type)->table.dlpack_type != wanted) continue;
    *device = (hetra_device){type, theirs->device_id};
    return HETRA_OK;
  }
  return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "no back end has DLPack's device type %d", wanted);
}

hetra_status hetra_view_from_dlpack(const hetra_dlpack_tensor *described, hetra_view *view) {
  HETRA_REQUIRE(described);
  HETRA_REQUIRE(view);
  hetra_dtype dtype;
  HETRA_TRY(find_dtype(described->dtype, &dtype));
  if (described->ndim > 0 && !described->shape) {
    return HETRA_INVALID("the DLPack tensor has rank %d but its shape is NULL", described->ndim);
  }
  if (described->byte_offset > INT64_MAX) {
    return HETRA_FAIL(HETRA_ERROR_OVERFLOW,
                      "the DLPack tensor's byte_offset, %" PRIu64 ", overflows 63 bits",
                      described->byte_offset);
  }
  hetra_view found = hetra_view_dense(described->data, dtype, described->ndim, described->shape);
  HETRA_TRY(find_device(described, &found.device));
  found.offset = (int64_t)described->byte_offset;
  for (int32_t i = 0; described->strides && found.rank <= HETRA_MAX_RANK && i < found.rank; i++) {
    found.strides[i] = described->strides[i];
  }
  hetra_extent extent;
  HETRA_TRY(hetra_view_check("the DLPack tensor", &found, &extent));
  *view = found;
  return HETRA_OK;
}

static hetra_status take_in(const hetra_dlpack_tensor *theirs, bool read_only,
                            void (*deleter)(void *), void *managed, hetra_tensor **tensor) {
  hetra_view view;
  HETRA_TRY(hetra_view_from_dlpack(theirs, &view));
  uint32_t flags = HETRA_TENSOR_SHARED | (read_only ? HETRA_TENSOR_READ_ONLY : 0);
  return hetra_tensor_wrap_named("the DLPack tensor", &view, flags, deleter, managed, tensor);
}

// One of Hetra's own comes back as the tensor that it was, with its version and its streams.
static hetra_status take_back(exported *out, hetra_tensor **tensor) {
  *tensor = hetra_tensor_retain(out->tensor);
  free_exported(out);
  return HETRA_OK;
}

static void give_back_versioned(void *managed) {
  hetra_dlpack_versioned *theirs = managed;
  if (theirs->deleter) theirs->deleter(managed);
}

static void give_back_legacy(void *managed) {
  hetra_dlpack_legacy *theirs = managed;
  if (theirs->deleter) theirs->deleter(managed);
}

// Whoever held the descriptor may have edited it.
static bool is_unchanged(const exported *out, const hetra_dlpack_tensor *theirs, bool read_only) {
  exported fresh = {.tensor = out->tensor};
  hetra_dlpack_tensor ours = describe(&fresh);
  return read_only == hetra_view_is_read_only(hetra_tensor_view(out->tensor)) &&
         theirs->data == ours.data && theirs->byte_offset == ours.byte_offset &&
         theirs->device_type == ours.device_type && theirs->device_id == ours.device_id &&
         !memcmp(&theirs->dtype, &ours.dtype, sizeof ours.dtype) && theirs->ndim == ours.ndim &&
         theirs->shape == out->view.shape && theirs->strides == out->view.strides &&
         !memcmp(out->view.shape, fresh.view.shape, sizeof fresh.view.shape) &&
         !memcmp(out->view.strides, fresh.view.strides, sizeof fresh.view.strides);
}

hetra_status hetra_tensor_from_dlpack(struct DLManagedTensorVersioned *managed,
                                      hetra_tensor **tensor) {
  HETRA_REQUIRE(managed);
  HETRA_REQUIRE(tensor);
  const hetra_dlpack_versioned *theirs = (hetra_dlpack_versioned *)managed;
  if (theirs->major != HETRA_DLPACK_MAJOR) {
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE, "the tensor is DLPack %u.%u, but Hetra reads %d.x",
                      theirs->major, theirs->minor, HETRA_DLPACK_MAJOR);
  }
  if ((theirs->flags & PADDED) && theirs->dl_tensor.dtype.code == E2M1FN) {
    return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                      "the tensor's float4 elements are padded, and Hetra's are two to a byte");
  }
  bool read_only = theirs->flags & HETRA_DLPACK_READ_ONLY;
  if (theirs->deleter == free_versioned &&
      is_unchanged(theirs->manager_ctx, &theirs->dl_tensor, read_only)) {
    return take_back(theirs->manager_ctx, tensor);
  }
  return take_in(&theirs->dl_tensor, read_only, give_back_versioned, managed, tensor);
}

hetra_status hetra_tensor_from_legacy_dlpack(struct DLManagedTensor *managed,
                                             hetra_tensor **tensor) {
  HETRA_REQUIRE(managed);
  HETRA_REQUIRE(tensor);
  const hetra_dlpack_legacy *theirs = (hetra_dlpack_legacy *)managed;
  if (theirs->deleter == free_legacy &&
      is_unchanged(theirs->manager_ctx, &theirs->dl_tensor, false)) {
    return take_back(theirs->manager_ctx, tensor);
  }
  return take_in(&theirs->dl_tensor, false, give_back_legacy, managed, tensor);
}
